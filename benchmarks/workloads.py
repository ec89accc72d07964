"""The models and data of the frontier benchmark. All are random, so nothing is downloaded.

The large ones are for a GPU, on which the others would time little but the launching of kernels.
"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

BLOCKS = ("Bottleneck", "GPT2Block", "TransformerEncoderLayer")
_GPTS = {
    "gpt": {"n_layer": 8, "n_embd": 256, "n_head": 4, "n_positions": 512},
    "gpt_large": {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024},
}
_ENCODERS = {"wide": (12, 512), "wide_large": (12, 1536), "tiny": (4, 64)}  # depth and width
_INPUTS = {
    "resnet50": (32, 3, 160, 160),
    "resnet50_large": (128, 3, 224, 224),
    "wide": (160, 32, 512),
    "wide_large": (256, 32, 1536),
    "tiny": (64, 32, 64),
}


def build_model(name: str) -> nn.Module:
    # Without this, two plain runs of a convolutional model on a GPU differ.
    torch.backends.cudnn.deterministic = True
    if name.startswith("resnet50"):
        from torchvision.models import resnet50

        return resnet50()
    if name in _GPTS:
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(**_GPTS[name], vocab_size=256, use_cache=False, bos_token_id=0, eos_token_id=0)
        return GPT2LMHeadModel(config)
    depth, width = _ENCODERS[name]
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * width, 10))


def build_data(name: str) -> TensorDataset | list[dict[str, Tensor]]:
    source = torch.Generator().manual_seed(1)
    if name in _GPTS:
        texts = torch.randint(256, (64, _GPTS[name]["n_positions"]), generator=source)
        return [{"input_ids": text, "labels": text} for text in texts]
    shape, classes = _INPUTS[name], 1000 if name.startswith("resnet50") else 10
    return TensorDataset(torch.randn(shape, generator=source), torch.randint(classes, shape[:1], generator=source))
