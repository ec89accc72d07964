"""Put back whatever an extra pass changed, so that profiling, cutting and recomputing leave no mark on the run.

A ``Snapshot`` holds objects and generators as they were. Tensors' values are kept in one of two ways. Where it is
known which may change, the snapshot copies those at once. ``Rollback`` is for passes of which nothing is known: the
runtime tells it of each write before it happens, and it copies within the budget.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy.random
import torch
from torch import Tensor, nn

from ..compat.autograd import next_node_number
from ..compat.graph import node_number
from ..compat.ownership import storage_key
from ..compat.tensors import inner_tensors, storage_of
from ..memory.tier import as_bytes
from ..residency.graph import Value
from ..runtime.executor import Executor
from ..runtime.randomness import generator_state, generators_kept, restore_generators
from ..runtime.replay import View
from ..runtime.runtime import Runtime
from .attributes import Attributes, has_storage
from .iterators import warning_if_advanced
from .reachable import reachable, reachable_outside


class Snapshot:
    """Some objects and the global generators, as they are now."""

    def __init__(
        self,
        objects: Iterable[Any],
        device: torch.device,
        *,
        tables: Sequence[Any] = (),
        copies: dict[int, Tensor] | None = None,
        inner: Sequence[Tensor] = (),
    ) -> None:
        """``copies`` come from ``copies_of``. Each takes the place of its tensor in the modules' ``tables``, or
        becomes the data of an ``inner`` one, which any object may hold.

        So a tensor is swapped and never overwritten, since autograd refuses a saved buffer that was written to.
        """
        self._objects, self._tables, self._device = list(objects), tables, device
        self._copies = copies or {}
        self._inner = [tensor for tensor in inner if id(tensor) in self._copies]
        self._past, self._past_tables = Attributes(self._objects), Attributes(tables)
        self._random = generator_state(device)

    def has_changed(self) -> bool:
        return any(self._past.changed())

    def restore(self) -> None:
        self._past.restore()
        self._past_tables.restore(self._copies)
        for tensor in self._inner:
            tensor.data = self._copies[id(tensor)]
        restore_generators(self._random, self._device)

    @contextmanager
    def visited(self) -> Iterator[Callable[[], None]]:
        """Go back to the snapshot, once, and then return to the present. Yields a way to return the objects early."""
        with generators_kept(self._device), ExitStack() as tensors, ExitStack() as objects:
            tensors.callback(Attributes(self._tables).restore)
            for tensor in self._inner:
                tensors.callback(setattr, tensor, "data", tensor.data)
            objects.callback(Attributes(self._objects).restore)
            self.restore()
            yield objects.close


def copies_of(chosen: Sequence[Tensor], others: Iterable[Tensor]) -> dict[int, Tensor]:
    """By id. Tensors that share memory share a copy of it, also those among ``others``."""
    views: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in filter(has_storage, (*chosen, *others)):
        views[storage_key(tensor)][id(tensor)] = tensor
    copies: dict[int, Tensor] = {}
    for tensor in chosen:
        if tensor.requires_grad or id(tensor) in copies:
            continue
        group = views[storage_key(tensor)] if has_storage(tensor) else {}
        if len(group) > 1:
            memory = storage_of(as_bytes(storage_of(tensor)).clone())
            copies |= {key: View.of(view, 0).on(memory) for key, view in group.items() if not view.requires_grad}
        else:
            copies[id(tensor)] = tensor.detach().clone()
    return copies


class Rollback:
    """Undoes trial passes that run under the runtime.

    The model's state runs on from one trial to the next, as it will in training. Whatever else a trial reaches, such
    as its batch, is put back after each, since the next may be given the same.
    """

    def __init__(self, runtime: Runtime, model: nn.Module) -> None:
        self._runtime, self._model = runtime, model
        self._generators: dict[torch.Generator, Tensor] = {}
        # Copies of values from before their first change: in all trials, and in the one under way.
        self._copies: dict[Value, Value] = {}
        self._trial_copies: dict[Value, Value] = {}
        self._outside: dict[int, Any] = {}  # by id, the storages that this trial reaches outside the model
        self._first_node = 0

    @contextmanager
    def afterwards(self) -> Iterator[Snapshot]:
        """Around all trials."""
        runtime = self._runtime
        with runtime.interceptor.paused():
            snapshot = Snapshot([random, numpy.random, *reachable(self._model)], runtime.device.torch_device)
        try:
            yield snapshot
        finally:
            # One generator can come in several wrappers, and the first to be seen has the earliest state.
            for generator, state in reversed(self._generators.items()):
                generator.set_state(state)
            with runtime.interceptor.paused():
                snapshot.restore()
                self._restore_values(self._copies)

    @contextmanager
    def trial(self, forward: Callable[[], Any]) -> Iterator[None]:
        """Around one call of ``forward``, with its backward."""
        paused = self._runtime.interceptor.paused
        with paused():
            objects = list(reachable_outside(self._model, forward))
            attributes, own = Attributes(objects), _storages([*self._model.parameters(), *self._model.buffers()])
            self._outside = {key: storage for key, storage in _storages(objects).items() if key not in own}
        self._first_node = next_node_number()
        with warning_if_advanced(objects):
            try:
                yield
            finally:
                with paused():
                    attributes.restore()
                    self._restore_values(self._trial_copies)
                self._outside = {}

    def backward(self, loss: Tensor) -> None:
        """A trial's backward, after which every leaf has the gradient that it had before."""
        leaves, is_older = _ends_of_graph(loss, self._first_node)
        with self._runtime.interceptor.paused():
            gradients = [(leaf, leaf.grad) for leaf in leaves]
            for leaf, gradient in gradients:
                if gradient is not None and not has_storage(gradient):  # No one would be told of a write to it.
                    leaf.grad = None
        try:
            # The real pass needs the part of the graph that was made before the trial, outside the loss function.
            loss.backward(retain_graph=is_older)
        finally:
            with self._runtime.interceptor.paused():
                for leaf, gradient in gradients:
                    leaf.grad = gradient

    def keep(self, value: Value) -> None:
        """Copy a locked value before its first change. The copy counts against the budget, and may be spilled."""
        copies = self._trial_copies if self.is_outside(value) else self._copies
        if value not in copies:
            ledger, nbytes = self._runtime.ledger, value.nbytes
            ledger.make_room(nbytes)
            copy = copies[value] = Value(nbytes)
            self._runtime.storages.copy(value, copy)
            ledger.add(copy, None if value.queue is None else ledger.streamed)

    def keep_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators[generator] = generator.get_state()

    def is_outside(self, value: Value) -> bool:
        return id(value.payload.storage) in self._outside

    def _restore_values(self, copies: dict[Value, Value]) -> None:
        ledger = self._runtime.ledger
        while copies:
            value, copy = copies.popitem()
            if value.live:
                ledger.acquire([value, copy])
                size = copy.payload.storage.nbytes()
                value.payload.storage[:size].copy_(copy.payload.storage)
                ledger.wrote(value)
                ledger.unlock([value, copy])
            ledger.release(copy)


@contextmanager
def changing_only(model: nn.Module, runtime: Runtime, forward: Callable[[], Any]) -> Iterator[None]:
    """Around a call of ``forward`` whose effect on the model is wanted, and on its batch is not."""
    rollback = Rollback(runtime, model)

    class Keeper(Executor):
        def before_write(self, value: Value) -> None:
            if rollback.is_outside(value):
                rollback.keep(value)

    with rollback.trial(forward), runtime.interceptor.using(Keeper(runtime.storages, runtime.kernels)):
        yield


def _storages(objects: Iterable[Any]) -> dict[int, Any]:
    tensors = (part for item in objects if issubclass(type(item), Tensor) for part in inner_tensors(item))
    return {id(storage): storage for storage in map(storage_of, filter(has_storage, tensors))}


def _ends_of_graph(loss: Tensor, first_node: int) -> tuple[list[Tensor], bool]:
    """The leaves that the loss depends on, and whether it goes through a node from before ``first_node``."""
    todo: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    leaves, seen, is_older = [] if todo else [loss], set(todo), False
    while todo:
        node = todo.pop()
        if not node.next_functions and hasattr(node, "variable"):
            leaves.append(node.variable)
        is_older |= node_number(node) < first_node
        following = {inner for inner, _ in node.next_functions if inner is not None} - seen
        seen |= following
        todo += following
    return leaves, is_older
