"""Frozen linear layers and experts with 4-bit weights, quantized by torchao to NF4 (Dettmers et al., "QLoRA").

The parts of a weight are ordinary frozen parameters, so every strategy moves them as it does any other.
"""

import math
import sys
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..compat.patching import replaced
from ..data.checks import import_extra
from ..profiling.shape_only import needs_values
from .kinds import is_transformers_model

BLOCK = 64  # weights that share a scale
_SCALE_BLOCK = 256  # scales that share a factor, as they are quantized in turn
_CHUNK = 2**17  # weights rounded at once, at 128 bytes each: torchao's own chunk would set a small model's minimum


class NF4Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        super().__init__()
        to_nf4 = import_extra("torchao.quantization", "finetune", "adapter=qlora").to_nf4
        self.out_features, self.in_features = weight.shape
        scale_block = math.gcd(weight.numel() // BLOCK, _SCALE_BLOCK)
        with replaced(sys.modules[to_nf4.__module__], {"CHUNK_SIZE": _CHUNK if needs_values() else weight.numel()}):
            # In float32, since the factors overflow float16.
            packed = to_nf4(weight.detach().float().contiguous(), BLOCK, scale_block)
        self.codes = nn.Parameter(packed.quantized_data, requires_grad=False)
        self.scales = nn.Parameter(packed.quantized_scalers.view(-1, packed.scaler_block_size), requires_grad=False)
        self.factors = nn.Parameter(packed.quantization_factor[:, None], requires_grad=False)
        self.mean = nn.Parameter(packed.scaler_mean, requires_grad=False)
        # The two weights that each byte stands for. One look-up here replaces most of torchao's unpacking.
        self.pairs = nn.Parameter(torch.cartesian_prod(packed.nf4, packed.nf4).to(weight.dtype), requires_grad=False)
        self.register_parameter("bias", bias)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, self.factors, self.mean, self.pairs

    @property
    def weight(self) -> Tensor:
        """For a model that reads a layer's weight without calling it."""
        return _unpack(*self.parts).view(self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        output = _Product.apply(x, *self.parts)
        return output if self.bias is None else output + self.bias.to(output.dtype)  # type: ignore[operator]


class _Product(torch.autograd.Function):
    """Unpacks again in backward. Autograd would keep every unpacked weight, and so the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        return functional.linear(x, _unpack(*parts).view(-1, x.shape[-1]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        return gradient @ _unpack(*parts).view(gradient.shape[-1], -1).to(gradient.dtype), *(None for _ in parts)


def _unpack(codes: Tensor, scales: Tensor, factors: Tensor, mean: Tensor, pairs: Tensor) -> Tensor:
    levels = pairs.index_select(0, codes.int()).view(-1, BLOCK)
    return levels * (scales / factors + mean).view(-1, 1).to(pairs.dtype)


def count_weights(model: nn.Module) -> int:
    """As many as the model had before any was packed."""
    packed = [layer for layer in model.modules() if isinstance(layer, NF4Linear)]
    saved = sum(layer.in_features * layer.out_features - sum(part.numel() for part in layer.parts) for layer in packed)
    return sum(weight.numel() for weight in model.parameters()) + saved


def quantize_frozen_layers(model: Any) -> int:
    """Replace them, and say how many. A language model's head and shared weights stay as they are."""
    conv1d = import_extra("transformers.pytorch_utils", "finetune", "adapter=qlora").Conv1D  # GPT-2's linear layer
    head = model.get_output_embeddings() if is_transformers_model(model) else None
    of_head = set(head.modules()) if head is not None else set()
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    paths = [
        path
        for path, layer in model.named_modules()
        if type(layer) in (nn.Linear, conv1d) and layer not in of_head and "original_module" not in path
        if not layer.weight.requires_grad and uses[id(layer.weight)] == 1 and layer.weight.numel() % BLOCK == 0
    ]
    for path in paths:  # by name, so that each layer is freed before the next is quantized
        layer = model.get_submodule(path)
        quantized = NF4Linear(layer.weight.t() if isinstance(layer, conv1d) else layer.weight, layer.bias)
        model.set_submodule(path, quantized.train(layer.training))
    experts = [path for path, module in model.named_modules() if "expert" in path and _stacks_of(module)]
    for path in experts:
        # peft's wrappers around the experts read the weights too.
        _quantize_experts(model.get_submodule(path), model.get_submodule(path.partition(".base_layer")[0]))
    return len(paths) + len(experts)


def _stacks_of(module: nn.Module) -> list[str]:
    """transformers keeps a weight of all the experts of a layer in one parameter, of three dimensions."""
    own = module.named_parameters(recurse=False)
    return [name for name, stack in own if stack.dim() == 3 and not stack.requires_grad and stack.numel() % BLOCK == 0]


def _quantize_experts(experts: nn.Module, outermost: nn.Module) -> None:
    shapes = {name: getattr(experts, name).shape for name in _stacks_of(experts)}
    for name in shapes:
        experts.add_module(f"{name}_nf4", NF4Linear(getattr(experts, name).flatten(0, 1), None))
        setattr(experts, name, None)
    # Backward runs it again. Autograd would keep every layer's unpacked experts.
    outermost.forward = partial(
        checkpoint, partial(_with_unpacked, experts, shapes, outermost.forward), use_reentrant=False
    )


def _with_unpacked(experts: nn.Module, shapes: dict[str, torch.Size], forward: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        for name, shape in shapes.items():
            setattr(
                experts, name, nn.Parameter(getattr(experts, f"{name}_nf4").weight.view(shape), requires_grad=False)
            )
        return forward(*args, **kwargs)
    finally:
        for name in shapes:
            setattr(experts, name, None)
