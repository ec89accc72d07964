"""The executor for the operators that build a model, which may read a memory-mapped checkpoint.

Every page of such a file that is read counts as the process's memory until it is *shed*, with ``MADV_DONTNEED``.
"""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.row_operators import CAST
from ..compat.tensors import address_of, storage_of
from ..memory.process import shed_file_pages
from ..memory.slicing import byte_size, pieces
from ..residency.graph import Value
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .kernels import Kernels
from .operators import is_plain, tensors_in
from .storages import Storages

READ_BETWEEN_SHEDS = 16 * 2**20


def is_borrowed(value: Value) -> bool:
    """Whether PyTorch does not own its memory, as with a memory-mapped checkpoint, so that we cannot free it."""
    return bool(value.nbytes) and not (value.payload.slot or value.payload.exposed or value.payload.storage.resizable())


class MappedReads:
    def __init__(self) -> None:
        self._unshed = 0
        self._addresses: set[int] = set()

    def note(self, tensor: Tensor) -> None:
        self._unshed += byte_size(tensor)
        self._addresses.add(address_of(storage_of(tensor)))
        if self._unshed >= READ_BETWEEN_SHEDS:
            shed_file_pages(*self._addresses)
            self._unshed, self._addresses = 0, set()

    def copy(self, source: Tensor, target: Tensor) -> None:
        """A piece at a time, so that a large tensor is never in memory twice. Both are contiguous."""
        rest = target.view(-1)
        for piece in pieces(source.view(-1), READ_BETWEEN_SHEDS):
            rest[: len(piece)].copy_(piece)
            rest = rest[len(piece) :]
            self.note(piece)

    def clone(self, source: UntypedStorage) -> UntypedStorage:
        target = torch.empty(source.nbytes(), dtype=torch.uint8, device=source.device)
        self.copy(target.new_empty(0).set_(source), target)
        return storage_of(target)


class Builder(Executor):
    """Tensors that no operator made, such as a loaded checkpoint's, count here too and can be evicted."""

    def __init__(self, storages: Storages, kernels: Kernels) -> None:
        super().__init__(storages, kernels)
        self._reads = MappedReads()

    def _meet(self, storage: UntypedStorage) -> Value:
        return self.storages.enter(storage, self.ledger.transient)

    def _call(self, event: Event, estimate: Estimate) -> Any:
        mapped = [
            tensor
            for tensor in tensors_in(event.args)
            if is_plain(tensor) and (value := self.storages.find(storage_of(tensor))) and is_borrowed(value)
        ]
        if not mapped or not self.kernels.are_real:
            return super()._call(event, estimate)
        is_conversion = event.info.base == CAST and mapped[0].is_contiguous()
        unshed = sum(map(byte_size, mapped))
        self.ledger.make_room(estimate.nbytes, min(unshed, READ_BETWEEN_SHEDS) if is_conversion else unshed)
        if is_conversion and self.kernels.are_real and "memory_format" not in event.kwargs:
            options = {key: event.kwargs[key] for key in ("dtype", "device") if key in event.kwargs}
            self._reads.copy(mapped[0], result := torch.empty_like(mapped[0], **options))
            return result
        result = super()._call(event, estimate)
        for tensor in mapped:
            self._reads.note(tensor)
        return result
