"""AdamW whose moments take a byte for each weight (Dettmers et al., "8-bit Optimizers via Block-wise Quantization").

A moment is kept in blocks, each as its largest magnitude and a code for each element's share of that. A weight is
updated a piece at a time, so its moments are never whole in float32. torchao's ``AdamW8bit`` compiles a kernel for each
shape of weight, which takes a C++ compiler on a CPU, and it fails if a schedule sets the rate to a float.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..spec.errors import ConfigError

Group = dict[str, Any]
_BLOCK = 256
_PIECE = 2**13 * _BLOCK
_FEWEST_PACKED = 4096  # The moments of a smaller weight stay in float32.
_MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # and whether each has a sign


class AdamW8bit(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, adamw_options(lr, betas, eps, weight_decay))

    def state_sizes(self, group: Group, weight: Tensor) -> tuple[int, ...]:
        """A plan moves the codes and scales of both moments as one."""
        count = weight.numel()
        return (len(_MOMENTS) * (count + 4 * count // _BLOCK),) if _is_packed(weight) else adamw_sizes(weight)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        codes: dict[str, _Code] = {}
        for group, weight, gradient in with_gradients(self):
            if not _is_packed(weight):
                adamw_step(weight, gradient, self.state[weight], group)
                continue
            codes = codes or {name: _Code(is_signed, weight.device) for name, is_signed in _MOMENTS.items()}
            _packed_step(weight, gradient, self.state[weight], group, codes)


def adamw_options(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> Group:
    numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
    for key, value in numbers.items():
        if not value >= 0:
            raise ConfigError(f"optimizer.{key}={value} must be 0 or more.")
    if len(betas) != 2 or not all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in betas):
        raise ConfigError(f"optimizer.betas={list(betas)} must be two numbers from 0 up to, but not including, 1.")
    return numbers | {"betas": betas}


def with_gradients(optimizer: Optimizer) -> Iterator[tuple[Group, Tensor, Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, weight, weight.grad.to_dense()) for weight in group["params"] if weight.grad is not None)


def adamw_sizes(weight: Tensor) -> tuple[int, ...]:
    return (4 * weight.numel(),) * len(_MOMENTS)


def adamw_step(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
    """With its moments in float32."""
    if not state:
        state.update({name: torch.zeros_like(weight, dtype=torch.float32) for name in _MOMENTS}, step=0)
    state["step"] += 1
    _update(weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"], group)


def _is_packed(weight: Tensor) -> bool:
    return weight.numel() >= _FEWEST_PACKED and not weight.numel() % _BLOCK and weight.is_contiguous()


def _packed_step(
    weight: Tensor, gradient: Tensor, state: dict[str, Any], group: Group, codes: dict[str, "_Code"]
) -> None:
    weights, gradients = weight.view(-1, _BLOCK), gradient.reshape(-1, _BLOCK)
    if not state:
        state["step"] = 0
        for name in _MOMENTS:
            state[name] = torch.zeros_like(weights, dtype=torch.uint8)
            state[f"{name}_scale"] = weights.new_zeros((len(weights), 1), dtype=torch.float32)
    state["step"] += 1
    for start in range(0, len(weights), _PIECE // _BLOCK):
        rows = slice(start, start + _PIECE // _BLOCK)
        packed = {name: (state[name][rows], state[f"{name}_scale"][rows]) for name in _MOMENTS}
        moments = {name: codes[name].unpack(*packed[name]) for name in _MOMENTS}
        _update(weights[rows], gradients[rows], moments["exp_avg"], moments["exp_avg_sq"], state["step"], group)
        for name in _MOMENTS:
            codes[name].pack(moments[name], *packed[name])


def _update(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: int, group: Group) -> None:
    (beta1, beta2), rate, gradient = group["betas"], group["lr"], gradient.float()
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    deviation = square.div(1 - beta2**step).sqrt_().add_(group["eps"])
    weight.mul_(1 - rate * group["weight_decay"]).addcdiv_(mean, deviation, value=-rate / (1 - beta1**step))


class _Code:
    """The paper's dynamic code: seven decades below 1, each with twice the levels of the one below it."""

    def __init__(self, is_signed: bool, device: torch.device) -> None:
        levels = []
        for decade in range(7):
            count = 2**decade if is_signed else 2 ** (decade + 1)
            levels += [10.0 ** (decade - 6) * (0.1 + 0.9 * (level + 0.5) / count) for level in range(count)]
        # A second moment has no zero, which would turn what is left of the first one into a huge step.
        others = [0.0, *(-level for level in levels)] if is_signed else []
        self._levels = torch.tensor(sorted([*others, *levels, 1.0]), device=device)
        # The nearest level to each bfloat16, by its bits: a look-up is far faster than a search.
        numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.bfloat16).float()
        borders = (self._levels[:-1] + self._levels[1:]) / 2
        self._nearest = torch.bucketize(numbers, borders, out_int32=True).to(torch.uint8)

    def unpack(self, codes: Tensor, scales: Tensor) -> Tensor:
        return self._levels.index_select(0, codes.int().view(-1)).view(codes.shape).mul_(scales)

    def pack(self, values: Tensor, codes: Tensor, scales: Tensor) -> None:
        scales.copy_(values.abs().amax(1, keepdim=True))
        shares = values.div_(scales.clamp(min=torch.finfo(torch.float32).tiny)).bfloat16()
        bits = shares.view(torch.int16).int().add_(2**15)
        codes.copy_(self._nearest.index_select(0, bits.view(-1)).view(codes.shape))
