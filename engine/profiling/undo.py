"""Put back whatever a trial pass changed, so that profiling leaves no mark on the run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..residency.graph import Value
from ..runtime.runtime import Runtime
from .attributes import Attributes, reachable


class Undo:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._copies: dict[Value, Value] = {}
        self._generators: dict[torch.Generator, Tensor] = {}

    def keep(self, value: Value) -> None:
        """Copy a locked value before its first change. The copy counts against the budget, and may be spilled."""
        if value not in self._copies:
            ledger = self._runtime.ledger
            ledger.make_room(value.nbytes)
            copy = self._copies[value] = Value(value.nbytes)
            self._runtime.storages.copy(value, copy)
            ledger.add(copy, None if value.queue is None else ledger.streamed)

    def keep_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators[generator] = generator.get_state()

    @contextmanager
    def afterwards(self, model: nn.Module) -> Iterator[Attributes]:
        paused = self._runtime.interceptor.paused
        self.keep_generator(torch.default_generator)
        self.keep_generator(self._runtime.device.generator())
        with paused():
            attributes = Attributes(reachable(model))
        try:
            yield attributes
        finally:
            with paused():
                attributes.restore()
            self._restore_generators()
            self._restore_contents()

    def _restore_generators(self) -> None:
        # One generator can come in several wrappers, and the first to be seen has the earliest state.
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)

    def _restore_contents(self) -> None:
        ledger = self._runtime.ledger
        with self._runtime.interceptor.paused():
            for value, copy in self._copies.items():
                if value.live:
                    ledger.acquire([value, copy])
                    size = copy.payload.storage.nbytes()
                    value.payload.storage[:size].copy_(copy.payload.storage)
                    ledger.wrote(value)
                    ledger.unlock([value, copy])
                ledger.release(copy)
