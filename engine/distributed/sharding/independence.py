"""Find out whether an optimizer can be divided: whether it updates each weight without a look at the others.

One that learns a step size from all the gradients, or clips by their global norm, would see only a share of them and
train to another result. Nothing in an optimizer's interface tells, so it is tried on small stand-ins.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...runtime.randomness import generator_state, generators_kept, seed_all
from ...runtime.updates import is_streamable
from ...spec.errors import Unsupported
from .shards import keep_only

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
_SIDE, _STEPS = 8, 8
# Of the stand-ins' gradients: a threshold on the norm of all is passed, and one on the smallest's alone is not.
_MAGNITUDES = (1e-3, 1e3, 1e-2)


def require_independence(optimizer: Optimizer, make: MakeOptimizer) -> None:
    """``make`` builds another of its kind. Call inside ``managed()``."""
    if is_streamable(optimizer):
        return
    name = type(optimizer).__name__
    kinds = {weight.dim(): weight for group in optimizer.param_groups for weight in group["params"]}
    try:
        with generators_kept(next(iter(kinds.values())).device):
            is_independent = _is_independent(make, list(kinds.values()))
    except Exception as error:
        raise Unsupported(
            f"shard=true cannot tell whether {name} may be divided, since it fails on a share of the weights "
            f"({type(error).__name__}: {error}). Use shard=false."
        ) from error
    if not is_independent:
        raise Unsupported(
            f"shard=true cannot divide {name}: its update of one weight depends on the others, and each process "
            "would see only its share of them. Use shard=false, or an optimizer that updates each weight by itself."
        )


def _is_independent(make: MakeOptimizer, kinds: Sequence[Tensor]) -> bool:
    together, draws = _trial(make, kinds, None)
    # Under an optimizer that draws random numbers, only the first weight gets the same ones when it is alone.
    for place in range(1 if draws else len(together)):
        alone, _ = _trial(make, kinds, place)
        if not torch.allclose(alone[place], together[place], 0, 0, equal_nan=True):
            return False
    return True


def _trial(make: MakeOptimizer, kinds: Sequence[Tensor], only: int | None) -> tuple[list[Tensor], bool]:
    """The weights in the optimizer's order, and whether it drew random numbers."""
    seed_all(0)
    gradients: dict[Tensor, Tensor] = {}
    for like in kinds:
        for magnitude in _MAGNITUDES:
            noise = torch.randn([min(size, _SIDE) for size in like.shape], dtype=like.dtype, device=like.device)
            gradients[nn.Parameter(torch.randn_like(noise) / 100)] = noise * magnitude
    optimizer = make(list(gradients))  # type: ignore[arg-type]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    kept = weights if only is None else [weights[only]]
    keep_only(optimizer, {weight: weight for weight in kept})
    draws, device = False, kinds[0].device
    for step in range(_STEPS):
        for weight in kept:
            weight.grad = gradients[weight].clone()
        seed_all(step)
        before = generator_state(device)
        optimizer.step()
        draws |= generator_state(device) != before
    return [weight.detach() for weight in weights], draws
