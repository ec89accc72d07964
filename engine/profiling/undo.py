"""Put back whatever a trial pass changed, so that profiling leaves no mark on the run."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..planning.graph import Value
from ..runtime.operators import is_plain
from ..runtime.runtime import Runtime
from ..runtime.storages import storage_of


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
    def afterwards(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._restore_contents)
            stack.callback(self._restore_generators)
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            self.keep_generator(torch.default_generator)
            self.keep_generator(self._runtime.device.generator())
            with self._runtime.interceptor.paused():
                for tensor in filter(is_plain, (*model.parameters(), *model.buffers())):
                    stack.callback(self._rebind, tensor, tensor.data)
            for module in model.modules():
                self._keep_attributes(module, stack)
            yield

    def _keep_attributes(self, module: nn.Module, stack: ExitStack) -> None:
        """Counters, caches and rebound buffers, as deep as the module's own lists and dicts."""
        for item in (vars(module), *vars(module).values()):
            if isinstance(item, dict | list | set):
                stack.callback(_refill, item, item.copy())
            elif isinstance(item, random.Random):
                stack.callback(item.setstate, item.getstate())
            elif isinstance(item, numpy.random.RandomState):
                stack.callback(item.set_state, item.get_state())
            elif isinstance(item, numpy.random.Generator):
                stack.callback(setattr, item.bit_generator, "state", item.bit_generator.state)

    @staticmethod
    def _rebind(tensor: Tensor, data: Tensor) -> None:
        if storage_of(tensor) is not storage_of(data):
            tensor.data = data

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


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
