"""Muon (Jordan et al.) for a model's hidden matrices, and AdamW for its embeddings, its head and its vectors.

Muon's update is scaled to the size of AdamW's (Liu et al., "Muon is Scalable for LLM Training"), so both take one rate.
``torch.optim.Muon`` takes matrices only, and multiplies in bfloat16, which most CPUs emulate at a hundredth the speed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..data.checks import require_fractions
from .adamw_8bit import Group, adamw_options, adamw_sizes, adamw_step, with_gradients

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_ADAMW_RMS = 0.2
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Muon(Optimizer):
    """A group with ``use_muon=False`` is AdamW's. ``betas`` and ``eps`` are for those alone."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        require_fractions("optimizer", momentum=momentum)
        super().__init__(params, adamw_options(lr, betas, eps, weight_decay) | {"momentum": momentum, "use_muon": None})

    def divide(self, model: nn.Module) -> None:
        """Split each group that has no ``use_muon`` in two: the model's hidden matrices, and the rest."""
        hidden = _hidden_matrices(model)
        for group in [group for group in self.param_groups if group["use_muon"] is None]:
            weights = group["params"]
            self.param_groups.append(group | {"params": [w for w in weights if w not in hidden], "use_muon": False})
            group.update(params=[weight for weight in weights if weight in hidden], use_muon=True)

    def state_sizes(self, group: Group, weight: Tensor) -> tuple[int, ...]:
        return adamw_sizes(weight) if _is_adamws(group, weight) else (weight.nbytes,)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, weight, gradient in with_gradients(self):
            state = self.state[weight]
            if _is_adamws(group, weight):
                adamw_step(weight, gradient, state, group)
                continue
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
            update = _orthogonalized(gradient.lerp(momentum, group["momentum"]).flatten(1))  # Nesterov's
            rate = group["lr"] * _ADAMW_RMS * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update.reshape(weight.shape), alpha=-rate)


def _is_adamws(group: Group, weight: Tensor) -> bool:
    return weight.dim() < 2 or group["use_muon"] is False


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring every singular value near 1."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], _QUINTIC
    wide = (matrix.t() if is_tall else matrix).to(torch.float32 if matrix.is_cpu else torch.bfloat16)
    wide = wide / wide.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.t()
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.t() if is_tall else wide


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Matrices and convolutions' filters, less embeddings and the head, which is the last layer."""
    hidden: set[Tensor] = set()
    others: set[Tensor] = set()
    head: list[Tensor] = []
    for path, module in model.named_modules():
        is_convolution = isinstance(module, _CONVOLUTIONS)
        for name, weight in module.named_parameters(recurse=False):
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) or "embed" in name or "tokens_delta" in path
            is_matrix = weight.dim() == 2 or (is_convolution and weight.dim() > 2)
            (hidden if is_matrix and not is_table else others).add(weight)
        if (is_convolution or isinstance(module, nn.Linear)) and "lora_" not in path:
            head = list(module.parameters(recurse=False))
    return hidden - others - set(head)
