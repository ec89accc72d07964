"""Keep a value where it is for as long as code outside PyTorch holds on to its memory."""

import weakref
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from ..compat.memory import swap
from ..compat.ownership import has_unknown_holder
from ..compat.tensors import storage_of
from ..residency.graph import Value
from ..residency.ledger import Queue
from .operators import is_plain
from .storages import Storages


class Holder:
    """Stands for whoever holds the memory: a loan lasts as long as this object."""


class Loans:
    """Use it with the runtime paused."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._queues: dict[Value, Queue | None] = {}  # the eviction queue that each was in before
        self._holders: Counter[Value] = Counter()
        self.returned: list[Value] = []  # one for each holder that has died, which it may do at any moment
        self.held_by_cpp: list[weakref.ref[Tensor]] = []  # lent at the first call of an extension

    def find_held(self, tensors: Iterable[Tensor]) -> None:
        """Note which of those that are new to the runtime are held by C++, perhaps by an extension."""
        for tensor in filter(is_plain, tensors):
            value = self._storages.find(storage_of(tensor))
            if (value is None or value.payload.is_outsider) and has_unknown_holder(tensor):
                self.held_by_cpp.append(weakref.ref(tensor))

    def lend(self, value: Value, holder: Holder | None) -> None:
        """With no holder it is for good. The borrower may write to it at any time."""
        storages = self._storages
        storages.ledger.prepare_write(value, keep_copy=True)
        if value.resident:
            storages.ledger.wrote(value)
        if holder is None:
            self._queues.pop(value, None)
        elif value in self._queues or not value.payload.exposed:
            self._queues.setdefault(value, value.queue)
            self._holders[value] += 1
            weakref.finalize(holder, self.returned.append, value)
        storages.pin(value)

    def end_returned(self) -> None:
        """Make the values evictable again whose holders have died."""
        while self.returned:
            value = self.returned.pop()
            self._holders[value] -= 1
            if self._holders[value]:
                continue
            del self._holders[value]
            if value not in self._queues:
                continue
            queue, storage = self._queues.pop(value), value.payload.storage
            if storage is not None:
                if queue is not None and not (storage.resizable() or value.payload.slot):  # after ``numpy()``
                    self._storages.ledger.make_room(0, value.nbytes)
                    swap(storage, storage.clone())
                value.payload.exposed = False
                self._storages.settle(value, queue)
