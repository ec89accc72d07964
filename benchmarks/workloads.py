"""The models and data of the frontier benchmark. All are random, so nothing is downloaded."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

BLOCKS = ("Bottleneck", "GPT2Block", "TransformerEncoderLayer")


def build_model(name: str) -> nn.Module:
    # Without this, two plain runs of a convolutional model on a GPU differ.
    torch.backends.cudnn.deterministic = True
    if name == "resnet50":
        from torchvision.models import resnet50

        return resnet50()
    if name == "gpt":
        from transformers import GPT2Config, GPT2LMHeadModel

        shape = {"n_layer": 8, "n_embd": 256, "n_head": 4, "vocab_size": 256, "n_positions": 512}
        return GPT2LMHeadModel(GPT2Config(**shape, use_cache=False, bos_token_id=0, eos_token_id=0))
    depth, width = {"wide": (12, 512), "tiny": (4, 64)}[name]
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * width, 10))


def build_data(name: str) -> TensorDataset | list[dict[str, Tensor]]:
    source = torch.Generator().manual_seed(1)
    if name == "gpt":
        return [{"input_ids": text, "labels": text} for text in torch.randint(256, (64, 512), generator=source)]
    shape, classes = {
        "resnet50": ((32, 3, 160, 160), 1000),
        "wide": ((160, 32, 512), 10),
        "tiny": ((64, 32, 64), 10),
    }[name]
    return TensorDataset(torch.randn(shape, generator=source), torch.randint(classes, shape[:1], generator=source))
