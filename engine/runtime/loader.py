"""The executor for what a script does between its passes, which may be to load a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, UntypedStorage

from ..compat.tensors import address_of, storage_of
from ..memory.process import shed_file_pages
from ..memory.tier import CAN_SWAP, swap
from ..residency.graph import Value
from ..residency.trace import SMALLEST_MOVED
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .kernels import Kernels
from .operators import is_plain
from .storages import Storages

_COPYING = {"copy_": 1, "_to_copy": 0, "clone": 0}  # with the place of the source among the arguments
_COPIED_BETWEEN_SHEDS = 16 * 2**20


class Loader(Executor):
    def __init__(self, storages: Storages, kernels: Kernels) -> None:
        super().__init__(storages, kernels)
        self._next_bytes: int | None = None  # while a file is read: the room that its next tensor may take
        self._unshed = 0

    @contextmanager
    def reading(self, largest: int) -> Iterator[None]:
        """Around ``torch.load``. What it reads counts and may leave, though no operator has made it."""
        before, self._next_bytes = self._next_bytes, largest
        try:
            yield
        finally:
            self._next_bytes = before

    def make_room_to_read(self) -> None:
        """For the file's next tensor, and for the copy that can leave."""
        self.ledger.make_room(0, 2 * (self._next_bytes or 0))

    def _meet(self, storage: UntypedStorage) -> Value:
        if self._next_bytes is None or storage.device != self.storages.device.torch_device:
            return super()._meet(storage)
        if storage.nbytes() >= SMALLEST_MOVED:
            self._next_bytes = max(self._next_bytes, storage.nbytes())
            if CAN_SWAP and not storage.resizable():  # Its memory is the reader's, and not ours to free.
                self.ledger.make_room(0, storage.nbytes())
                swap(storage, storage.clone())
            self.ledger.admit(storage.nbytes())
            self.make_room_to_read()
        return self.storages.enter(storage, self.ledger.transient)

    def _call(self, event: Event, estimate: Estimate) -> Any:
        """A mapped file's pages become resident as they are read, and stay so until they are given back."""
        source = event.args[_COPYING[event.info.base]] if event.info.base in _COPYING else None
        if not (isinstance(source, Tensor) and self._is_borrowed(source)):
            return super()._call(event, estimate)
        self.ledger.make_room(0, source.nbytes + estimate.nbytes)
        result = super()._call(event, estimate)
        self._unshed += source.nbytes
        if self._unshed >= _COPIED_BETWEEN_SHEDS:
            shed_file_pages(address_of(storage_of(source)))
            self._unshed = 0
        return result

    def _is_borrowed(self, tensor: Tensor) -> bool:
        if not (tensor.is_cpu and is_plain(tensor)) or self.storages.device.asynchronous:
            return False
        storage = storage_of(tensor)
        value = self.storages.find(storage)
        return not storage.resizable() and value is not None and not value.nbytes
