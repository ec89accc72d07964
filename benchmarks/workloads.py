"""The models and data of the frontier benchmark. All are random, so nothing is downloaded.

The large ones are for a GPU, on which the others would time little but the launching of kernels.
"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

BLOCKS = ("Bottleneck", "GPT2Block", "TransformerEncoderLayer", "LlamaDecoderLayer")
_GPTS = {
    "gpt": {"n_layer": 8, "n_embd": 256, "n_head": 4, "n_positions": 512},
    "gpt_large": {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024},
}
_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_TOY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 256}
# The shape, the type of the weights and the tokens in a row. They train under bf16 autocast.
LLAMAS = {
    "llama1b": (_1B, torch.float32, 2048),
    "llama1b_lora": (_1B, torch.bfloat16, 2048),
    "llama8b": (_8B, torch.bfloat16, 2048),
    "llama_tiny": (_TOY, torch.float32, 64),
}
_WORDS = 128256
_ENCODERS = {"wide": (12, 512), "wide_large": (12, 1536), "tiny": (4, 64)}  # depth and width
_INPUTS = {
    "resnet50": (32, 3, 160, 160),
    "resnet50_large": (128, 3, 224, 224),
    "wide": (160, 32, 512),
    "wide_large": (256, 32, 1536),
    "tiny": (64, 32, 64),
}


def _llama(name: str, device: str) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    shape, dtype, _ = LLAMAS[name]
    config = LlamaConfig(
        **{"vocab_size": _WORDS} | shape, num_attention_heads=32, num_key_value_heads=8, use_cache=False
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if not name.endswith("lora"):
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


def build_model(name: str, device: str = "cpu") -> nn.Module:
    """A Llama is drawn on the ``device``, since the CPU would take minutes."""
    if name in LLAMAS:
        return _llama(name, device)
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
    if name in _GPTS or name in LLAMAS:
        is_gpt = name in _GPTS
        words = 256 if is_gpt else LLAMAS[name][0].get("vocab_size", _WORDS)
        texts = torch.randint(words, (64, _GPTS[name]["n_positions"] if is_gpt else LLAMAS[name][2]), generator=source)
        return [{"input_ids": text, "labels": text} for text in texts]
    shape, classes = _INPUTS[name], 1000 if name.startswith("resnet50") else 10
    return TensorDataset(torch.randn(shape, generator=source), torch.randint(classes, shape[:1], generator=source))
