"""Number a pass's tensors, and tell which of them the model's Python code can still reach.

Those are all that a later stage can use, so they are what crosses a cut: a skip kept in a list as much as the
next layer's argument. A tensor that only autograd holds stays where it is.
"""

import sys
import weakref

import torch
from torch import Tensor

from ...compat.ownership import is_held_by_cpp


def _references(ref: "weakref.ref[Tensor]") -> int:
    tensor = ref()
    return 0 if tensor is None else sys.getrefcount(tensor)


def _calibrate() -> tuple[int, int]:
    """What `_references` gives for one holder in Python, and how much a holder in C++ adds: both vary by version."""
    tensor = torch.empty(1)
    alone = _references(weakref.ref(tensor))
    view = tensor[:]
    shared = _references(weakref.ref(tensor))
    del view
    return alone, shared - alone


_ONE_HOLDER, _ADDED_BY_CPP = _calibrate()


def _reachable(ref: "weakref.ref[Tensor]") -> Tensor | None:
    count = _references(ref)
    tensor = ref()
    if tensor is None:
        return None
    return tensor if count - _ADDED_BY_CPP * is_held_by_cpp(tensor) >= _ONE_HOLDER else None


class Numbering:
    """Holds no tensor alive."""

    def __init__(self) -> None:
        self.count = 0
        self._tensors: dict[int, weakref.ref[Tensor]] = {}
        self._numbers: dict[int, int] = {}

    def add(self, tensor: Tensor, number: int | None = None) -> int:
        number = self.count if number is None else number
        self.count = max(self.count, number + 1)
        self._tensors[number] = weakref.ref(tensor)
        self._numbers[id(tensor)] = number
        return number

    def forget(self, number: int) -> None:
        self._tensors.pop(number, None)

    def tensor(self, number: int) -> Tensor | None:
        ref = self._tensors.get(number)
        return None if ref is None else ref()

    def number(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        # A new tensor may have been given the id of a dead one.
        return number if number is not None and self.tensor(number) is tensor else None

    def live(self, since: int = 0) -> dict[int, Tensor]:
        refs = ((number, self._tensors.get(number)) for number in range(since, self.count))
        return {number: tensor for number, ref in refs if ref and (tensor := _reachable(ref)) is not None}
