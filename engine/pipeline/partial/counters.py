"""Find the Python values that one forward pass leaves for the next, such as a step count or an annealed temperature.

A stage that stops before such a value is written never sees it change, so no cut may part a read from a later write.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ...compat.modules import MODULE_INTERNALS
from ...compat.patching import replaced
from ...compat.tensors import version_of
from ...profiling.attributes import Attributes
from .slots import Slot, inside

_DEPTH, _MOST_PARTS = 2, 256
_PLAIN = (int, float, bool, str)
_MISSING = object()


@dataclass
class Counters:
    """By slot, the segments that looked up what an earlier pass left there, and those that changed it."""

    readers: dict[Slot, set[int]] = field(default_factory=lambda: defaultdict(set))
    writers: dict[Slot, set[int]] = field(default_factory=lambda: defaultdict(set))
    inner_writers: dict[Slot, set[int]] = field(default_factory=lambda: defaultdict(set))  # inside a helper object


class CounterWatch:
    """Over one pass, which begins with ``segment``."""

    def __init__(
        self,
        counters: Counters,
        modules: Sequence[nn.Module],
        helpers: Collection[Slot],
        counting: Collection[Slot],
        segment: int,
    ) -> None:
        """``helpers`` are known to change. An integer inside one of ``counting`` is taken to be read from the start."""
        self._counters, self._modules, self._helpers = counters, modules, helpers
        self._counting = counting
        self._first = self._segment = segment
        self._assigned: dict[int, set[str]] = {id(module): set() for module in modules}
        self._mark()

    @contextlib.contextmanager
    def reads_seen(self) -> Iterator[None]:
        def look_up(module: nn.Module, name: str) -> Any:
            value = object.__getattribute__(module, "__dict__")
            if (assigned := self._assigned.get(id(module))) is not None:
                is_whole = name == "__dict__" and not _is_library(sys._getframe(1).f_globals.get("__name__", ""))
                for read in (value.keys() if is_whole else {name}) - assigned - MODULE_INTERNALS:
                    self._counters.readers[module, read].add(self._segment)
            return object.__getattribute__(module, name)

        def assign(module: nn.Module, name: str, value: Any) -> None:
            set_attribute(module, name, value)
            self._assigned.get(id(module), set()).add(name)

        set_attribute = nn.Module.__setattr__
        with replaced(nn.Module, {"__getattribute__": look_up, "__setattr__": assign}):
            yield

    def end_segment(self, following: int) -> None:
        counters, own, counts, insides = self._counters, self._own, self._counts, self._insides
        self._mark()
        for slot in own.keys() | self._own.keys():
            if _differs(own.get(slot, _MISSING), self._own.get(slot, _MISSING)):
                counters.writers[slot].add(self._segment)
        for slot, (objects, versions) in insides.items():
            if any(objects.changed()) or any(version_of(tensor) != version for tensor, version in versions):
                counters.inner_writers[slot].add(self._segment)
        for slot in changed_among(counts, self._counts):
            if type(counts[slot]) is int:
                counters.readers[slot].add(self._first)
                counters.writers[slot].add(self._segment)
        self._segment = following

    def _mark(self) -> None:
        # Only a tensor's kind is kept: the analysis follows its uses, and holding it here would keep it alive.
        self._own: dict[Slot, Any] = {
            (module, name): Tensor if isinstance(value, Tensor) else value
            for module in self._modules
            for name, value in vars(module).items()
            if name not in MODULE_INTERNALS
        }
        self._counts = plain_values(self._counting)
        parts = ((slot, inside([slot], self._modules)) for slot in self._helpers)
        self._insides = {
            slot: (Attributes(objects), [(tensor, version_of(tensor)) for tensor in tensors])
            for slot, (objects, tensors) in parts
        }


def plain_values(slots: Iterable[Slot]) -> dict[Slot, Any]:
    """The numbers and text in these attributes, also inside a small list, dictionary or helper object, by path."""
    return {
        (module, path): value
        for module, name in slots
        for path, value in _plain_in(vars(module).get(name), name, _DEPTH)
    }


def changed_among(before: dict[Slot, Any], now: dict[Slot, Any]) -> list[Slot]:
    """The slots whose value has changed. One that was only added or removed is taken for a cache's, and ignored."""
    return [slot for slot, value in before.items() if _differs(now.get(slot, value), value)]


def _plain_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _PLAIN):
        yield path, value
    elif depth and not isinstance(value, Tensor | nn.Module | type | ModuleType):
        parts = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
        pairs = enumerate(parts) if isinstance(parts, list) else parts.items()
        for key, part in pairs if len(parts) <= _MOST_PARTS else ():
            yield from _plain_in(part, f"{path}.{key}", depth - 1)


def _differs(now: Any, before: Any) -> bool:
    """Numbers and text by value, with NaN equal to itself; anything else by identity."""
    return now is not before and (type(now) not in _PLAIN or repr(now) != repr(before))


def _is_library(module_name: str) -> bool:
    """These go through a module's ``__dict__`` for their own bookkeeping."""
    return module_name.startswith(("torch.", "tightfit.")) or module_name.partition(".")[0] in sys.stdlib_module_names
