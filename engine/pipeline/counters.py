"""Find the Python values that one forward pass leaves for the next, such as a step count or an annealed temperature.

A stage that stops before such a value is written never sees it change, so no cut may part a read from a later write.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..profiling.attributes import MODULE_INTERNALS
from .state import Slot

_DEPTH, _MOST_PARTS = 2, 256
_NUMBERS = (int, float, bool)
_MISSING = object()


@dataclass
class Counters:
    """The segments that read what an earlier pass left in a slot, and those that changed it."""

    readers: dict[Slot, set[int]] = field(default_factory=lambda: defaultdict(set))
    writers: dict[Slot, set[int]] = field(default_factory=lambda: defaultdict(set))


class CounterWatch:
    """Over one pass. Reads inside a helper object cannot be seen, so they are taken to come in the first segment."""

    def __init__(self, counters: Counters, modules: Sequence[nn.Module], helped: Collection[nn.Module], segment: int):
        """The numbers inside helper objects are followed for the modules in ``helped``."""
        self._counters, self._modules, self._helped = counters, modules, helped
        self._first = self._segment = segment
        self._initial = {id(module): dict(vars(module)) for module in modules}
        self._own, self._inner = self._read_own(), self._read_inner()

    @contextlib.contextmanager
    def reads_seen(self) -> Iterator[None]:
        def look_up(module: nn.Module, name: str) -> Any:
            if name not in MODULE_INTERNALS and (initial := self._initial.get(id(module))) is not None:
                now = object.__getattribute__(module, "__dict__").get(name, _MISSING)
                if now is initial.get(name, _MISSING):
                    self._counters.readers[module, name].add(self._segment)
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = look_up  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__

    def end_segment(self, following: int) -> None:
        own, inner = self._read_own(), self._read_inner()
        for slot in own.keys() | self._own.keys():
            if _differs(own.get(slot, _MISSING), self._own.get(slot, _MISSING)):
                self._counters.writers[slot].add(self._segment)
        for slot, number in inner.items():
            if _differs(number, self._inner.get(slot, number)):  # A new entry is a cache being filled.
                self._counters.readers[slot].add(self._first)
                self._counters.writers[slot].add(self._segment)
        self._own, self._inner, self._segment = own, inner, following

    def _read_own(self) -> dict[Slot, Any]:
        """A tensor stands as its kind: the survey follows its uses, and holding it here would keep it alive."""
        return {
            (module, name): Tensor if isinstance(value, Tensor) else value
            for module in self._modules
            for name, value in vars(module).items()
            if name not in MODULE_INTERNALS
        }

    def _read_inner(self) -> dict[Slot, float]:
        return {
            (module, path): number
            for module in self._helped
            for name, value in vars(module).items()
            if name not in MODULE_INTERNALS and type(value) not in _NUMBERS
            for path, number in _numbers_in(value, name, _DEPTH)
        }


def _numbers_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, float]]:
    if type(value) in _NUMBERS:
        yield path, value
    elif depth and not isinstance(value, Tensor | nn.Module | type | ModuleType):
        parts = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
        pairs = enumerate(parts) if isinstance(parts, list) else parts.items()
        for key, part in pairs if len(parts) <= _MOST_PARTS else ():
            yield from _numbers_in(part, f"{path}.{key}", depth - 1)


def _differs(now: Any, before: Any) -> bool:
    """Numbers and text by value, with NaN equal to itself; anything else by identity."""
    return now is not before and (type(now) not in (*_NUMBERS, str) or repr(now) != repr(before))
