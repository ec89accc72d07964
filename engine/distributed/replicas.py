"""Keep data-parallel replicas equal: the same start, summed gradients and common buffers."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from ..control.controller import Controller
from .buckets import take_from_first
from .ranks import Ranks
from .reducing.reducer import BucketReducer
from .running_stats import RunningStats
from .written import Written


class Replicas:
    """For a job whose every process has the whole model."""

    def __init__(
        self,
        model: nn.Module,
        controller: Controller,
        ranks: Ranks,
        warn: Callable[[str], None],
        reducer: BucketReducer,
    ) -> None:
        self._model, self._controller, self._ranks, self._warn = model, controller, ranks, warn
        self._reducer = reducer
        self._warned: set[str] = set()
        with self._exchanging():
            # The seed makes them equal already, unless the model's factory has another source of chance.
            take_from_first([*model.parameters(), *model.buffers()])
            self._stats = RunningStats(model)
        self._written = Written(model, self._stats.buffer_ids())
        self._is_in_step = False
        reducer.start()

    @contextlib.contextmanager
    def turn(self, is_last: bool) -> Iterator[None]:
        """Around each replica's turn at a batch, also on one that got none. A replica that fails stops all here."""
        if not self._is_in_step:
            self._is_in_step = True
            with self._exchanging():
                self._written.begin_step()
        with self._ranks.together(), self._reducer.turn(is_last):
            yield
        with self._exchanging():
            self._stats.merge(self._ranks.size)

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Around the optimizer's step."""
        return self._reducer.updating()

    def end_window(self) -> None:
        with self._exchanging():
            self._reducer.end_window()
        self._share_written()
        self._is_in_step = False

    def _share_written(self) -> None:
        """There is no rule for merging what a pass writes to a buffer or a weight, so the first replica's wins."""
        with self._exchanging():
            own = self._written.names()
        if not self._ranks.max([bool(own)])[0]:
            return
        names, tensors = sorted(set().union(*self._ranks.gather(own))), self._written.tensors()
        with self._exchanging():
            own_forms = {name: f"{tensors[name].dtype} {tensors[name].shape}" for name in names if name in tensors}
        forms = self._ranks.gather(own_forms)
        # One that follows the batch's shape, as a cache of positions does, fits no other replica.
        alike = [name for name in names if len({form.get(name) for form in forms}) == 1]
        with self._exchanging():
            take_from_first(tensors[name] for name in alike)
        self._warn_once(alike, "every process takes the first one's after each step")
        self._warn_once(sorted(set(names) - set(alike)), "each process keeps its own while their shapes differ")

    def _warn_once(self, names: list[str], rule: str) -> None:
        if names and rule not in self._warned:
            self._warned.add(rule)
            self._warn(f"A pass changes {names[0]}. With nproc, {rule}, so the result may differ from one process's.")

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        with self._controller.managed(), self._controller.without_refusal():
            yield
