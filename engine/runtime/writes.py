"""Tell the ledger of writes that are made while the runtime is paused."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..residency.graph import Value
from .storages import Storages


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
