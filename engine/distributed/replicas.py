"""Keep data-parallel replicas equal: the same start, summed gradients and common buffers."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from ..compat.tensors import version_of
from ..control.fitter import Fitter
from .buckets import sum_gradients, take_from_first
from .ranks import Ranks
from .running_stats import RunningStats


class Replicas:
    """For a job whose every process has the whole model."""

    def __init__(self, model: nn.Module, fitter: Fitter, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self._model, self._fitter, self._ranks, self._warn = model, fitter, ranks, warn
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._warned = False
        with self._exchanging():
            # The seed makes them equal already, unless the model's factory has another source of chance.
            take_from_first([*model.parameters(), *model.buffers()])
            self._stats = RunningStats(model)
        self._marks = self._buffer_marks()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Around each replica's turn at a batch, also on one that got none. A replica that fails stops all here."""
        with self._ranks.together():
            yield
        with self._exchanging():
            self._stats.merge(self._ranks.size)

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Around the optimizer's step."""
        return contextlib.nullcontext()

    def end_window(self) -> None:
        self._sum_gradients()
        self._share_buffers()

    def _sum_gradients(self) -> None:
        with self._exchanging():
            sum_gradients(self._trained)

    def _share_buffers(self) -> None:
        """There is no rule for merging an arbitrary buffer, so the first replica's wins."""
        marks = self._buffer_marks()
        changed = self._ranks.max([mark != self._marks.get(name) for name, mark in marks.items()]) if marks else []
        names = [name for name, anywhere in zip(marks, changed, strict=True) if anywhere]
        if not names:
            return
        with self._exchanging():
            take_from_first(map(self._model.get_buffer, names))
        self._marks = self._buffer_marks()
        if not self._warned:
            self._warned = True
            self._warn(
                f"The buffer {names[0]} changes in training. With nproc, every process takes the first one's after "
                "each step, so the result differs from one process's."
            )

    def _buffer_marks(self) -> dict[str, tuple[int, int]]:
        merged = self._stats.buffer_ids()
        return {name: (id(b), version_of(b)) for name, b in self._model.named_buffers() if id(b) not in merged}

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        with self._fitter.managed(), self._fitter.without_refusal():
            yield
