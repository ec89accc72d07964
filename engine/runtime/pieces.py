"""Apply an elementwise computation to tensors a piece at a time, so that those on the slow tier stay there."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import Tensor

from ..memory.tier import Slot
from ..residency.trace import piece_bytes, window_bytes
from .dense import has_gaps
from .storages import Storages

Compute = Callable[[list[Tensor], bool], object]  # the pieces, and whether they are the last
# A CPU kernel gives each thread at least so many elements, and takes up to so many of those in one vector step.
_GRAIN, _LANES = 32768, 64


def in_pieces(
    storages: Storages | None,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    compute: Compute,
    temporaries: int = 0,
    on_host: bool = False,
) -> None:
    """Call with the runtime paused; ``storages`` is None if nothing is managed.

    ``compute`` makes that many ``temporaries`` of a piece's size. With none, it takes resident tensors whole.
    With ``on_host``, the host computes if any written tensor is absent, which saves it the way to the device and back.
    """
    tensors = [*written, *read]
    nbytes, divisible = tensors[0].nbytes, same_dense_layout(tensors)
    overlaps = storages.device.overlaps if storages else not tensors[0].is_cpu
    piece = piece_bytes(nbytes, overlaps)
    is_whole = not (divisible and temporaries) or nbytes <= piece
    spans = partial(_spans, tensors[0], piece, temporaries)
    if storages is None:
        _apply(tensors, [None] * len(tensors), len(written), None if is_whole else spans(), compute)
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
        ledger.borrow(windows, workspace=temporaries * (min(nbytes, piece) if divisible else nbytes))
        for value in values[: len(written)]:
            if value in held and value.payload.slot:
                value.payload.slot.expect_write()
        storages.finish_copies(held)
        cut = None if is_whole and not any(absent) else spans()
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
    spans: list[range] | None,
    compute: Compute,
    on_host: bool = False,
) -> None:
    if spans is None:
        compute(tensors, True)
        return
    with ExitStack() as stack:
        sources = [
            stack.enter_context(closing(_pieces(tensor, slot, spans, place < writes, on_host)))
            for place, (tensor, slot) in enumerate(zip(tensors, absent, strict=True))
        ]
        # ``strict`` exhausts each generator, which then writes its last piece back.
        for span, *pieces in zip(spans, *sources, strict=True):
            compute(pieces, span is spans[-1])


def _spans(tensor: Tensor, piece_bytes: int, temporaries: int) -> list[range]:
    """Ranges of elements, the longest first.

    In 16 bits, an unfused CPU kernel rounds differently in the elements that are left after a thread's last vector
    step. So each thread's share of the whole is cut by itself, in lengths that leave no such elements anywhere else.
    """
    count, longest = tensor.numel(), piece_bytes // tensor.element_size()
    threads = torch.get_num_threads() if temporaries and tensor.is_cpu and tensor.element_size() == 2 else 1
    share, spans, start = -(-count // min(threads, -(-count // _GRAIN))), [], 0
    while start < count:
        length = min(longest, count - start, share - start % share)
        if threads > 1 and length > _GRAIN:
            length -= length % (_LANES * threads if length >= _GRAIN * threads else _GRAIN)
        spans.append(range(start, start := start + length))
    return sorted(spans, key=len, reverse=True)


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


def same_dense_layout(tensors: Sequence[Tensor]) -> bool:
    """Whether the same range of each one's storage holds the same elements."""
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return False
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    return not has_gaps(tensors[0]) and all(tensor.stride() == tensors[0].stride() for tensor in tensors)
