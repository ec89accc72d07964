"""Notice a pass that runs deeper than the watched ones, while the runtime does not watch its operators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

# The runtime looks away only if twice the tensors' peak fits.
_DEEPER = 1.5


class DepthGuard:
    """Counts the calls of a model's blocks."""

    def __init__(self, blocks: Sequence[nn.Module], on_deeper: Callable[[], None]) -> None:
        self._blocks, self._on_deeper = blocks, on_deeper
        self._most_watched = 0

    @contextmanager
    def counting(self, is_watched: bool) -> Iterator[None]:
        """Around one pass."""
        calls, is_counting = 0, True

        # A function, since a model that copies itself copies its hooks, and would copy a method's object too.
        def count(*_: object) -> None:
            nonlocal calls
            calls += 1
            if is_counting and calls > _DEEPER * self._most_watched:
                self._on_deeper()

        try:
            with ExitStack() as hooks:
                for block in self._blocks:
                    hooks.enter_context(block.register_forward_pre_hook(count))
                yield
        finally:
            is_counting = False
        if is_watched:
            self._most_watched = max(self._most_watched, calls)
