"""Tell when a trial pass has taken from an iterator, which is the one kind of state that cannot be put back."""

import gc
import io
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import GeneratorType
from typing import Any

_DEPTH = 4  # of iterators around iterators, as in enumerate(zip(...))


def is_iterator(item: Any) -> bool:
    """A file is one too, and is far more often written to."""
    return hasattr(type(item), "__next__") and not issubclass(type(item), io.IOBase)


@contextmanager
def warning_if_advanced(items: Iterable[Any]) -> Iterator[None]:
    before = [(item, list(_place(item, _DEPTH))) for item in items if is_iterator(item)]
    yield
    for iterator, earlier in before:
        if list(map(_key, _place(iterator, _DEPTH))) != list(map(_key, earlier)):
            warnings.warn(
                f"The loss function takes from a {type(iterator).__name__}. It is also run to be profiled, and what it "
                "took then is lost to training. Call next() outside it, and pass what that gives as an input.",
                stacklevel=1,
            )


def _place(iterator: Any, depth: int) -> Iterator[Any]:
    """Things of which at least one changes with each item, in the iterators that are common."""
    if type(iterator) is GeneratorType:
        yield iterator.gi_frame and iterator.gi_frame.f_lasti  # Its variables are among its referents.
    elif type(iterator) is itertools.count:
        yield repr(iterator)
    elif type(iterator).__module__ == "builtins":
        yield operator.length_hint(iterator)
    parts = vars(iterator).values() if type(iterator).__dictoffset__ else gc.get_referents(iterator)
    for part in parts:
        yield part
        for inner in part if type(part) is tuple and len(part) <= _DEPTH else [part]:
            if depth and is_iterator(inner):
                yield from _place(inner, depth - 1)


def _key(part: Any) -> Any:
    return part if type(part) in (int, str) else id(part)
