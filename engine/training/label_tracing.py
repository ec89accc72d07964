"""Watch one pass, to see which loss functions it calls and how it makes their targets out of the batch.

Models shift, pad and mask their labels each in a way of its own. Replaying those few calls on another batch gives the
targets that its loss will have, before the model has run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..batches.containers import Keys, map_tensors, tensors_by_keys, tensors_in
from ..compat.dispatch import without_modes, without_torch_function

# Calls that have no size of the watched batch among their arguments, and so suit any other.
_REPLAYED = frozenset(
    [
        *("__getitem__", "pad", "roll", "squeeze", "unsqueeze", "transpose", "t", "flatten", "long", "bool"),
        *("masked_fill", "where", "eq", "ne", "gt", "lt", "ge", "le", "__eq__", "__ne__"),
        *("__and__", "__or__", "__invert__", "logical_and", "logical_or", "logical_not"),
    ]
)
_WRITES = frozenset(["__setitem__", "masked_fill_"])
_COPIES = frozenset(["contiguous", "clone", "detach", "to", "cuda", "cpu"])


@dataclass(frozen=True)
class Recipe:
    """How to make a tensor from the tensors of a batch. It pickles, so that a dry run can hand it on."""

    function: Callable[..., Tensor] | None  # None takes the batch's tensor at the keys in ``args``
    args: tuple[Any, ...]  # with a recipe in the place of each tensor
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_shifted: bool = False  # it leaves out the first position, as the targets of a causal model do

    def make(self, tensors: dict[Keys, Tensor]) -> Tensor:
        if self.function is None:
            return tensors[self.args]
        first, *more = _made(self.args, tensors)
        if self.function.__name__ not in _WRITES:
            return self.function(first, *more, **_made(self.kwargs, tensors))
        self.function(copy := first.clone(), *more, **_made(self.kwargs, tensors))
        return copy


@dataclass(frozen=True)
class LossCall:
    """One call of a loss from ``torch.nn.functional``. The fields after ``is_last`` are those of one over classes."""

    reduction: str
    is_last: Callable[[Tensor], bool]  # whether the given loss is this call's result, unchanged
    targets: int = 0  # how many class indices it was given
    recipe: Recipe | None = None
    ignore_index: int = -100
    class_weights: list[float] | None = None


class LabelTracer(TorchFunctionMode):
    """It runs no operator that the runtime sees, so the watched pass is traced like any other."""

    def __init__(self, data: Any) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self._recipes = WeakIdKeyDictionary()
        for keys, tensor in tensors_by_keys(data):
            self._recipes[tensor] = Recipe(None, keys)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        with without_torch_function():
            if "reduction" in kwargs and getattr(func, "__module__", None) == F.__name__:
                self.calls.append(self._loss_call(func, args, kwargs, result))
            elif args and isinstance(args[0], Tensor) and args[0] in self._recipes:
                self._follow(func, args, kwargs, result)
        return result

    def _loss_call(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Tensor) -> LossCall:
        known = WeakIdKeyDictionary({result: True})  # A reference would keep the pass's graph alive.
        if func not in (F.cross_entropy, F.nll_loss) or args[1].is_floating_point():
            return LossCall(kwargs["reduction"], known.__contains__)
        with without_modes():
            weights = None if kwargs["weight"] is None else kwargs["weight"].tolist()
        recipe = self._recipes.get(args[1])
        return LossCall(
            kwargs["reduction"], known.__contains__, args[1].numel(), recipe, kwargs["ignore_index"], weights
        )

    def _follow(self, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        name, source = getattr(func, "__name__", ""), self._recipes[args[0]]
        if name in _WRITES or (name.endswith("_") and not name.startswith("_")):
            del self._recipes[args[0]]
            if name in _WRITES and (recipe := self._replayed(func, source, args, kwargs)):
                self._recipes[args[0]] = recipe
        elif not isinstance(result, Tensor) or result.is_floating_point():
            return
        elif name in _COPIES and (result.dtype == torch.bool) == (args[0].dtype == torch.bool):
            self._recipes[result] = source
        elif name in ("view", "reshape") and result.dim() == 1:
            self._recipes[result] = Recipe(torch.flatten, (source,), is_shifted=source.is_shifted)
        elif name in _REPLAYED and (recipe := self._replayed(func, source, args, kwargs)):
            self._recipes[result] = recipe

    def _replayed(self, func: Any, source: Recipe, args: tuple, kwargs: dict[str, Any]) -> Recipe | None:
        """None if the call takes a tensor that does not come from the batch, or picks positions by number."""
        is_indexing = func.__name__ in ("__getitem__", "__setitem__")
        index = (args[1] if isinstance(args[1], tuple) else (args[1],)) if is_indexing else ()
        parts = [part for part in index if isinstance(part, slice)]
        is_one_sample = bool(index) and isinstance(index[0], int)
        is_foreign = any(tensor not in self._recipes for tensor in tensors_in((args[1:], kwargs)))
        if is_one_sample or is_foreign or not all(map(_fits_any_length, parts)):
            return None
        more, keywords = map_tensors((args[1:], kwargs), self._recipes.__getitem__)
        is_shift = func.__name__ == "__getitem__" and any(part.start == 1 for part in parts)
        return Recipe(func, (source, *more), keywords, source.is_shifted or is_shift)


def _fits_any_length(part: slice) -> bool:
    """An end that is counted from the start may be the watched batch's length."""
    return all(isinstance(bound, int | None) for bound in (part.start, part.stop)) and (part.stop or 0) <= 0


def _made(value: Any, tensors: dict[Keys, Tensor]) -> Any:
    if isinstance(value, Recipe):
        return value.make(tensors)
    if isinstance(value, dict):
        return {key: _made(item, tensors) for key, item in value.items()}
    return type(value)(_made(item, tensors) for item in value) if isinstance(value, list | tuple) else value
