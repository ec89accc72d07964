"""Tell the ledger of writes that no operator declares: the runtime's own, and those of kernels that it cannot see."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..memory.tier import as_bytes
from ..residency.graph import Value
from .storages import Storages

_WORD = 8  # bytes that are compared at once


@contextmanager
def changing(storages: Storages, written: Sequence[Value], read: Sequence[Value], workspace: int) -> Iterator[None]:
    """Have values whole on the device, for a computation that runs with the runtime paused."""
    ledger, values = storages.ledger, [*written, *read]
    ledger.acquire(values)
    try:
        ledger.make_room(0, workspace)
        for value in written:
            ledger.prepare_write(value, keep_copy=False)
            if value.payload.slot:
                value.payload.slot.expect_write()
        storages.finish_copies(values)  # A fused kernel declares that it writes the gradients too.
        yield
        for value in written:
            ledger.wrote(value)
    finally:
        ledger.unlock(values)


def as_words(value: Value) -> Tensor:
    """A resident value's bytes, in the widest type that will do."""
    elements = as_bytes(value.payload.storage)
    return elements if len(elements) % _WORD else elements.view(torch.int64)


class UnseenWrites:
    """Find out which of some locked values a kernel changes. Use it where no operator is seen.

    To take a value for changed is always exact, and ends its recipe and its saved copy. Where that would be a loss,
    its bytes are compared with a copy from before. No checksum would do, and nor would what an earlier call did: a
    kernel that has added zeros so far need not go on so.
    """

    def __init__(self, storages: Storages, would_keep: Callable[[Value], bool]) -> None:
        self._storages, self._ledger, self._would_keep = storages, storages.ledger, would_keep
        self._copies: dict[Value, tuple[Tensor, Value]] = {}
        self.written: dict[Value, None] = {}

    def expect(self, value: Value, compares: bool = True) -> None:
        """Before the kernel."""
        self._storages.finish_copies([value])
        if compares and value.nbytes and self._would_keep(value) and self._finds_room(value.nbytes):
            copy = as_words(value).clone()
            # It may be evicted in its turn, so no budget is refused for its sake.
            self._copies[value] = copy, self._storages.value_of(copy, self._ledger.transient)
        else:
            self.assume(value)

    def assume(self, value: Value) -> None:
        """Take it for changed from now on."""
        if value in self._copies:
            self._check([value])
        self._copies.pop(value, None)
        self.written[value] = None
        if value.resident:
            self._ledger.prepare_write(value, keep_copy=True)
            self._ledger.wrote(value)

    def check(self) -> None:
        """Note what has changed so far. With a GPU the host waits for it."""
        self._check(list(self._copies))

    def finish(self) -> list[Value]:
        """After the kernel. Returns what it may have changed."""
        self.check()
        self._copies.clear()
        self._storages.collect()
        for value in self.written:
            if value.live and value.resident:
                self._ledger.wrote(value)
        return list(self.written)

    def _finds_room(self, nbytes: int) -> bool:
        ledger, needed = self._ledger, nbytes + nbytes // _WORD
        ledger.admit(needed)
        ledger.evict(self._storages.shortfall(needed))
        return ledger.resident_bytes + needed <= ledger.limit and self._storages.shortfall(needed) <= 0

    def _check(self, values: list[Value]) -> None:
        values = [value for value in values if value.payload.storage is not None]
        if not values:
            return
        differences = torch.zeros(len(values), dtype=torch.bool, device=self._storages.device.torch_device)
        for value, differs in zip(values, differences, strict=True):
            copy, entry = self._copies[value]
            if entry.resident and not entry.pending:
                torch.any(copy != as_words(value), 0, out=differs)
            else:
                differs.fill_(True)
        for value, has_changed in zip(values, differences.tolist(), strict=True):
            if has_changed:
                self._note_change(value, *self._copies.pop(value))

    def _note_change(self, value: Value, copy: Tensor, entry: Value) -> None:
        ledger, self.written[value] = self._ledger, None
        if value.consumers and not value.recipe:  # The recipes that read it need what it held before.
            reader = next(iter(value.consumers))
            place = reader.inputs.index(value)
            ledger.acquire([entry])
            try:
                ledger.prepare_write(value, keep_copy=True)
                as_words(reader.inputs[place]).copy_(copy)
            finally:
                ledger.unlock([entry])
        ledger.wrote(value)
