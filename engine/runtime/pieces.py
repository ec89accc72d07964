"""Apply an elementwise computation to tensors a piece at a time, so that those on the slow tier stay there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..residency.graph import Value
from ..residency.trace import PIECE
from .storages import Storages

Compute = Callable[[list[Tensor], bool], None]  # the pieces, and whether they are the last


def in_pieces(
    storages: Storages | None,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    compute: Compute,
    on_host: bool = False,
) -> None:
    """Call with the runtime paused; ``storages`` is None if nothing is managed. The cuts never depend on residency.

    With ``on_host``, the host computes if any written tensor is absent, which saves it the way to the device and back.
    """
    tensors = [*written, *read]
    divisible = _same_dense_layout(tensors)
    if storages is None:
        _apply(tensors, [None] * len(tensors), len(written), divisible, compute)
        return
    ledger = storages.ledger
    values = [storages.value_of(tensor, ledger.persistent) for tensor in tensors]
    for value in values[: len(written)]:
        ledger.prepare_write(value, keep_copy=False)
    held = [value for value in values if value.resident or value.recipe or not divisible]
    ledger.acquire(held)
    try:
        piece = min(tensors[0].nbytes, PIECE)
        ledger.borrow(piece * (len(values) - len(held)), workspace=2 * piece)
        for value in values[: len(written)]:
            if value in held and value.payload.slot:
                value.payload.slot.expect_write()
        absent = [None if value in held else value for value in values]
        _apply(tensors, absent, len(written), divisible, compute, on_host and any(absent[: len(written)]))
        for value in values[: len(written)]:
            if value in held:
                ledger.wrote(value)
    finally:
        ledger.unlock(held)


def _apply(
    tensors: list[Tensor],
    absent: list[Value | None],
    writes: int,
    divisible: bool,
    compute: Compute,
    on_host: bool = False,
) -> None:
    count, step = tensors[0].numel(), PIECE // tensors[0].element_size()
    if not divisible or (count <= step and not any(absent)):
        compute(tensors, True)
        return
    for start in range(0, count, step):
        length = min(step, count - start)
        with ExitStack() as windows:
            pieces = []
            for place, (tensor, value) in enumerate(zip(tensors, absent, strict=True)):
                first, size = int(tensor.storage_offset()) + start, tensor.element_size()
                if value is None:
                    piece = tensor.as_strided((length,), (1,), first)
                    pieces.append(windows.enter_context(_on_host(piece, place < writes)) if on_host else piece)
                else:
                    window = value.payload.slot.window(first * size, (first + length) * size, place < writes, on_host)
                    pieces.append(windows.enter_context(window).view(tensor.dtype))
            compute(pieces, start + length == count)


@contextmanager
def _on_host(piece: Tensor, write: bool) -> Iterator[Tensor]:
    copy = piece.to("cpu", copy=True)
    yield copy
    if write:
        piece.copy_(copy)


def _same_dense_layout(tensors: list[Tensor]) -> bool:
    """Whether the same range of each one's storage holds the same elements."""
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return False
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    first = tensors[0]
    expected = 1
    for stride, size in sorted(zip(first.stride(), first.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return all(tensor.stride() == first.stride() for tensor in tensors)
