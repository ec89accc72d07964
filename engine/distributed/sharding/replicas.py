"""Keep replicas equal when each updates only its share of the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

from ...control.controller import Controller
from ..ranks import Ranks
from ..replicas import Replicas
from .reducer import ShardReducer


class ShardedReplicas(Replicas):
    def __init__(
        self, model: nn.Module, controller: Controller, ranks: Ranks, warn: Callable[[str], None], reducer: ShardReducer
    ) -> None:
        super().__init__(model, controller, ranks, warn)
        self._reducer = reducer
        reducer.start()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with super().turn(), self._reducer.turn():
            yield

    @contextmanager
    def updating(self) -> Iterator[None]:
        """No process may refuse halfway: the others would have updated their shares."""
        with self._controller.without_refusal():
            yield
            self._reducer.gather_weights()

    def _sum_gradients(self) -> None:
        self._reducer.end_window()
