"""The executor for the operators that build a model, which may read a memory-mapped checkpoint.

Every page of such a file that is read counts as the process's memory until it is *shed*, with ``MADV_DONTNEED``.
A model for a GPU is built on the CPU, as in PyTorch. What ``host_budget`` cannot hold then lies in a file too.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.row_operators import CAST
from ..compat.tensors import address_of, storage_of
from ..memory.host_tensors import READ_BETWEEN_SHEDS, HostTensors
from ..memory.process import shed_file_pages
from ..memory.slicing import byte_size, pieces
from ..memory.tier import as_bytes
from ..residency.graph import Value
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .kernels import Kernels
from .operators import is_plain, tensors_in
from .replay import View
from .storages import Storages


def is_borrowed(value: Value) -> bool:
    """Whether PyTorch does not own its memory, as with a memory-mapped checkpoint, so that we cannot free it."""
    return bool(value.nbytes) and not (value.payload.slot or value.payload.exposed or value.payload.storage.resizable())


class MappedReads:
    def __init__(self, host: HostTensors | None = None) -> None:
        self._host, self._unshed = host, 0
        self._addresses: set[int] = set()

    def note(self, tensor: Tensor) -> None:
        if self._host and self._host.shed(storage_of(tensor)):
            return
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
            if self._host:
                self._host.shed(storage_of(target))

    def clone(self, source: UntypedStorage) -> UntypedStorage:
        target = torch.empty(source.nbytes(), dtype=torch.uint8, device=source.device)
        self.copy(target.new_empty(0).set_(source), target)
        return storage_of(target)


class Builder(Executor):
    """Tensors that no operator made, such as a loaded checkpoint's, count here too and can be evicted."""

    def __init__(self, storages: Storages, kernels: Kernels, host: HostTensors | None) -> None:
        """``host`` is None on the CPU."""
        super().__init__(storages, kernels)
        self._host, self._reads = host, MappedReads(host)

    def _meet(self, storage: UntypedStorage) -> Value:
        return self.storages.enter(storage, self.ledger.transient)

    def _call(self, event: Event, estimate: Estimate) -> Any:
        if not self.kernels.are_real:
            return super()._call(event, estimate)
        mapped = [tensor for tensor in tensors_in(event.args) if is_plain(tensor) and self._is_mapped(tensor)]
        is_conversion = bool(mapped) and event.info.base == CAST and mapped[0].is_contiguous()
        if (unshed := sum(map(byte_size, mapped))) and not self._host:
            self.ledger.make_room(estimate.nbytes, min(unshed, READ_BETWEEN_SHEDS) if is_conversion else unshed)
        if is_conversion and "memory_format" not in event.kwargs and not event.kwargs.get("pin_memory"):
            options = {key: event.kwargs[key] for key in ("dtype", "device") if key in event.kwargs}
            self._reads.copy(mapped[0], result := self._placed(torch.empty_like(mapped[0], **options), is_empty=True))
            return result
        with self._host.shedding(map(storage_of, mapped)) if self._host else nullcontext():
            result = super()._call(event, estimate)
        for tensor in mapped:
            self._reads.note(tensor)
        return self._placed(result, event.info.base.startswith("empty")) if isinstance(result, Tensor) else result

    def _is_mapped(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        if self._host:
            return tensor.is_cpu and not storage.resizable()
        return (value := self.storages.find(storage)) is not None and is_borrowed(value)

    def _placed(self, tensor: Tensor, is_empty: bool) -> Tensor:
        """An operator's result, or its copy in the file if it is a new tensor on the host and RAM has no room."""
        if not (self._host and tensor.is_cpu and is_plain(tensor)) or self.storages.find(storage := storage_of(tensor)):
            return tensor
        if tensor.is_pinned() or (home := self._host.home_for(storage)) is storage:
            return tensor
        if not is_empty:
            self._reads.copy(as_bytes(storage), as_bytes(home))
        return View.of(tensor, 0).on(home)
