"""Read and write a range of a tensor's elements wherever the tensor is, without loading one that is on the slow tier.

Elements count in the order in which the weight lies in memory, which its gradient and its state share. Everything here
runs with the runtime paused.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...compat.tensors import storage_of
from ...residency.graph import Value
from ...residency.trace import PIECE
from ...runtime.gradients import Gradients
from ...runtime.storages import Storages
from .schedule import Span


class Layout:
    """The order of a weight's dimensions in memory. One with gaps counts row by row, as its gradient lies."""

    def __init__(self, weight: Tensor) -> None:
        dense = torch.empty_like(weight, device="meta")
        if dense.stride() != weight.stride():
            dense = dense.contiguous()
        self.strides = dense.stride()
        self.order = sorted(range(dense.dim()), key=lambda dim: -self.strides[dim])


class Elements:
    def __init__(self, storages: Storages, gradients: Gradients) -> None:
        self._storages, self._ledger, self._gradients = storages, storages.ledger, gradients

    def of(self, tensor: Tensor, layout: Layout, span: Span, write: bool) -> Iterator[tuple[slice, Tensor]]:
        """Flat windows that cover the span, each with its place in the span. Each is valid until the next."""
        value = self._value(tensor)
        if value is None and tensor.is_contiguous():
            yield slice(None), tensor.view(-1)[span.start : span.stop]
            return
        if value and write:
            self._ledger.prepare_write(value, keep_copy=False)
        if value and not (value.resident or value.recipe) and tensor.stride() == layout.strides:
            yield from self._windows(value, tensor, span.start, span.stop, write)
            return
        with self.resident(tensor):
            if write and value and value.payload.slot:
                value.payload.slot.expect_write()
            ordered = tensor.detach().permute(layout.order)
            flat = ordered.reshape(-1)
            yield slice(None), flat[span.start : span.stop]
            if write and storage_of(flat) is not storage_of(ordered):
                ordered.copy_(flat.view(ordered.shape))
            if write and value:
                self._ledger.wrote(value)

    @contextmanager
    def resident(self, tensor: Tensor) -> Iterator[None]:
        values = [value] if (value := self._value(tensor)) else []
        self._ledger.acquire(values)
        try:
            yield
        finally:
            self._ledger.unlock(values)

    def stays(self, tensor: Tensor) -> bool:
        """Whether the runtime has no way to move it in this pass."""
        return self._value(tensor) is None

    def zeros(self, like: Tensor, layout: Layout, is_absent: bool) -> Tensor:
        """A step's sum of gradients. ``is_absent`` says that the plan keeps it on the slow tier."""
        if is_absent and self._gradients.is_managed and like.stride() == layout.strides:
            return self._storages.blank(like)
        self._make_room(like.nbytes)
        zeros = torch.empty_strided(like.shape, layout.strides, dtype=like.dtype, device=like.device).zero_()
        self._value(zeros)
        return zeros

    def dense(self, gradient: Tensor) -> Tensor:
        if gradient.layout is torch.strided:
            return gradient
        self._make_room(gradient.numel() * gradient.element_size())
        return gradient.to_dense()

    def pinned_bytes(self, nbytes: int) -> Tensor:
        """Memory that counts among the job's tensors and never leaves, since a collective uses it at any time."""
        self._ledger.make_room(nbytes)
        memory = torch.zeros(nbytes, dtype=torch.uint8, device=self._storages.device.torch_device)
        self._storages.pin(self._storages.value_of(memory))
        return memory

    def _make_room(self, nbytes: int) -> None:
        if self._gradients.is_managed:
            self._storages.collect()
            self._ledger.make_room(nbytes)

    def _value(self, tensor: Tensor) -> Value | None:
        if self._gradients.is_managed:
            return self._storages.value_of(tensor, self._ledger.persistent)
        return self._storages.find(storage_of(tensor))

    def _windows(
        self, value: Value, tensor: Tensor, start: int, stop: int, write: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        size, base = tensor.element_size(), int(tensor.storage_offset()) + start
        for first in range(0, stop - start, PIECE // size):
            last = min(first + PIECE // size, stop - start)
            self._ledger.borrow((last - first) * size)
            with value.payload.slot.window((base + first) * size, (base + last) * size, write) as window:
                yield slice(first, last), window.view(tensor.dtype)
