"""The executor for what a script does between its passes, such as to step its optimizer or load a checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, swap
from ..compat.row_operators import CAST
from ..compat.tensors import storage_of
from ..residency.graph import Value
from ..residency.trace import SMALLEST_MOVED
from .builder import MappedReads
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .kernels import Kernels
from .operators import is_plain
from .storages import Storages
from .update_plan import UpdatePlan

_SOURCES = {"copy_": 1, "clone": 0, CAST: 0}  # by operator, the argument that it copies


class Loader(Executor):
    def __init__(self, storages: Storages, kernels: Kernels, update_plan: UpdatePlan) -> None:
        super().__init__(storages, kernels)
        self._update_plan = update_plan
        self._next_bytes: int | None = None  # while a file is read: the room that its next tensor may take
        self._reads = MappedReads()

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

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        if "foreach" not in name:  # Such a step comes back to each weight many times, which no plan expects.
            self._update_plan.before_operator(reads)
        return False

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
        """A checkpoint may be copied from a mapped file, whose pages stay resident until they are shed."""
        place = _SOURCES.get(event.info.base)
        if place is None or not self._is_borrowed(source := event.args[place]):
            return super()._call(event, estimate)
        self.ledger.make_room(estimate.nbytes, source.nbytes)
        result = super()._call(event, estimate)
        self._reads.note(source)
        return result

    def _is_borrowed(self, tensor: object) -> bool:
        if not (isinstance(tensor, Tensor) and tensor.is_cpu and is_plain(tensor)) or self.storages.device.asynchronous:
            return False
        storage = storage_of(tensor)
        value = self.storages.find(storage)
        return not storage.resizable() and value is not None and not value.nbytes
