"""A recorded operator call, which can run again on other storages and gives the same bytes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..compat.dispatch import kernels_only
from ..compat.kernel_settings import kernel_settings, with_kernel_settings
from ..residency.graph import Recipe, Value
from .events import Event
from .operators import OperatorInfo, is_plain, map_tensors, tensors_in


class View(NamedTuple):
    """A tensor argument, as a view of the storage at a place among the recipe's inputs."""

    place: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, place: int) -> "View":
        return cls(place, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class Call:
    """Made just before the operator runs, while its generator has yet to draw."""

    __slots__ = ("arguments", "generator", "info", "made", "random_state", "settings", "written")

    def __init__(self, info: OperatorInfo, arguments: Any, written: list[int], generator: Any) -> None:
        self.info = info
        self.arguments = arguments  # (args, kwargs), with a View for each tensor
        self.written = written  # places of the storages that it writes
        self.made: list[int] = []  # positions of the new storages among the tensors that it returns
        self.settings = kernel_settings()
        self.generator = generator
        self.random_state = generator.clone_state() if generator else None

    def run(self, storages: Sequence[UntypedStorage]) -> list[UntypedStorage]:
        """Returns the storages that it made, then those that it wrote."""
        args, kwargs = map_tensors(self.arguments, lambda view: view.on(storages[view.place]), View)
        with kernels_only(), with_kernel_settings(self.settings), self._same_draws():
            results = list(tensors_in(self.info.call(*args, **kwargs)))
        return [results[position].untyped_storage() for position in self.made] + [storages[i] for i in self.written]

    @contextmanager
    def _same_draws(self) -> Iterator[None]:
        # With fresh dropout masks the gradients would belong to a different network, and nothing would raise.
        if self.random_state is None:
            yield
            return
        later = _exchange_state(self.generator, self.random_state.clone_state())
        try:
            yield
        finally:
            _exchange_state(self.generator, later)


def _exchange_state(generator: torch.Generator, source: torch.Generator) -> torch.Generator:
    """Give the generator another's state, and return one that has its earlier state."""
    if generator.device.type == "cuda":
        # set_state would make cuDNN's recurrent layers seed their dropout anew, from this generator.
        earlier = generator.graphsafe_get_state()
        generator.graphsafe_set_state(source)
    else:
        earlier = generator.clone_state()
        generator.set_state(source.get_state())
    return earlier


def make_recipe(event: Event, value_of: Callable[[Tensor], Value]) -> Recipe | None:
    """For an operator that is about to run; None if its arguments could not be rebuilt as they are now."""
    info, args, kwargs = event.info, event.args, event.kwargs
    if statistics := info.updated_statistics(args):
        args = tuple(None if index in statistics else item for index, item in enumerate(args))
    for value in event.reads:
        # Borrowed memory, such as a NumPy array's, can change unseen. Met between passes, it has no size here.
        if value.payload.exposed or not (value.nbytes or value.payload.storage.resizable()):
            return None
    places: dict[Value, int] = {}

    def view(tensor: Tensor) -> View:
        if tensor.is_conj() or tensor.is_neg() or not is_plain(tensor):
            raise _NotAView
        return View.of(tensor, places.setdefault(value_of(tensor), len(places)))

    # A storage that is replaced whole is no input, so it takes its place after those.
    replaced = int(info.overwrites and args[0].is_contiguous() and args[0].nbytes == event.written[0].nbytes)
    out = {"out": kwargs["out"]} if info.fills_out and kwargs["out"].nbytes == event.written[0].nbytes else {}
    try:
        rest = map_tensors(args[replaced:], view)
        kwargs = {name: map_tensors(item, view) for name, item in kwargs.items() if name not in out}
        inputs = list(places)
        kwargs |= map_tensors(out, view)
        args = (view(args[0]), *rest) if replaced else rest
    except _NotAView:
        return None
    return Recipe(inputs, Call(info, (args, kwargs), [places[value] for value in event.written], event.generator))


class _NotAView(Exception):
    """A tensor is more than a strided view of its storage."""
