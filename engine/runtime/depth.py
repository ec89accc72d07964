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
        self._calls = self._most_watched = 0

    @contextmanager
    def counting(self, is_watched: bool) -> Iterator[None]:
        """Around one pass."""
        self._calls = 0
        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._count))
            yield
        if is_watched:
            self._most_watched = max(self._most_watched, self._calls)

    def _count(self, *_: object) -> None:
        self._calls += 1
        if self._calls > _DEEPER * self._most_watched:
            self._on_deeper()
