"""Apply an elementwise computation to tensors a piece at a time, so that those on the slow tier stay there."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from ..memory.tier import Slot
from ..residency.trace import piece_bytes, window_bytes
from .storages import Storages

Compute = Callable[[list[Tensor], bool], None]  # the pieces, and whether they are the last


def in_pieces(
    storages: Storages | None,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    compute: Compute,
    on_host: bool = False,
    is_fused: bool = False,
) -> None:
    """Call with the runtime paused; ``storages`` is None if nothing is managed.

    A computation that ``is_fused`` has no temporaries and gives the same bits however it is cut, so it takes resident
    tensors whole. For any other the cuts never depend on residency.
    With ``on_host``, the host computes if any written tensor is absent, which saves it the way to the device and back.
    """
    tensors = [*written, *read]
    nbytes, divisible = tensors[0].nbytes, _same_dense_layout(tensors)
    overlaps = storages.device.overlaps if storages else not tensors[0].is_cpu
    piece = piece_bytes(nbytes, overlaps)
    is_whole = not divisible or is_fused or nbytes <= piece
    if storages is None:
        _apply(tensors, [None] * len(tensors), len(written), None if is_whole else piece, compute)
        return
    ledger = storages.ledger
    values = [storages.value_of(tensor, ledger.persistent) for tensor in tensors]
    for value in values[: len(written)]:
        ledger.prepare_write(value, keep_copy=False)
    held = [value for value in values if value.resident or value.recipe or not divisible]
    ledger.acquire(held)
    try:
        absent = [None if value in held else value.payload.slot for value in values]
        windows = window_bytes(nbytes, overlaps) * (len(values) - len(held))
        ledger.borrow(windows, workspace=0 if is_fused else 2 * min(nbytes, piece))
        for value in values[: len(written)]:
            if value in held and value.payload.slot:
                value.payload.slot.expect_write()
        cut = None if is_whole and not any(absent) else piece
        _apply(tensors, absent, len(written), cut, compute, on_host and any(absent[: len(written)]))
        for value in values[: len(written)]:
            if value in held:
                ledger.wrote(value)
    finally:
        ledger.unlock(held)


def _apply(
    tensors: list[Tensor],
    absent: list[Slot | None],
    writes: int,
    piece: int | None,
    compute: Compute,
    on_host: bool = False,
) -> None:
    if piece is None:
        compute(tensors, True)
        return
    count, step = tensors[0].numel(), piece // tensors[0].element_size()
    spans = [range(start, min(start + step, count)) for start in range(0, count, step)]
    with ExitStack() as stack:
        sources = [
            stack.enter_context(closing(_pieces(tensor, slot, spans, place < writes, on_host)))
            for place, (tensor, slot) in enumerate(zip(tensors, absent, strict=True))
        ]
        # Being strict runs each source to its end, where it writes its last piece back.
        for span, *pieces in zip(spans, *sources, strict=True):
            compute(pieces, span.stop == count)


def _pieces(
    tensor: Tensor, slot: Slot | None, spans: list[range], write: bool, on_host: bool
) -> Generator[Tensor, None, None]:
    first, size = int(tensor.storage_offset()), tensor.element_size()
    if slot is not None:
        ranges = [range((first + span.start) * size, (first + span.stop) * size) for span in spans]
        with closing(slot.windows(ranges, write, on_host)) as windows:
            yield from (window.view(tensor.dtype) for window in windows)
        return
    for span in spans:
        piece = tensor.as_strided((len(span),), (1,), first + span.start)
        yield (copy := piece.to("cpu", copy=True) if on_host else piece)
        if on_host and write:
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
