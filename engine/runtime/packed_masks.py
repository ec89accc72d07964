"""Keep a dropout mask's draws as one bit each, so that making the mask again is a copy.

The CPU draws a mask on one core, an element at a time, which can take longer than the matrix product before it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ..memory.tier import memory_at
from ..residency.graph import Recipe
from ..residency.trace import SMALLEST_MOVED, Packing
from .estimates import Estimate
from .events import Event
from .operators import OperatorInfo
from .storages import Storages, storage_of

# Elements at a time, so that the bytes between a mask and its bits stay in the cache and out of the budget.
_CHUNK = 2**20


def keep_as_bits(event: Event, estimate: Estimate, storages: Storages, is_traced: bool) -> None:
    """If a recorded operator has just drawn a large mask, give it a recipe that reads bits. A trace only times it."""
    # A recipe with no inputs has replaced the whole of a contiguous storage.
    if event.info.base != "bernoulli_" or event.recipe is None or event.recipe.inputs:
        return
    mask = event.args[0]
    if not mask.is_cpu or _packed_bytes(mask) < SMALLEST_MOVED:
        return
    storages.ledger.make_room(_packed_bytes(mask))
    bits, seconds = storages.device.timed(lambda: pack(mask))
    if estimate.packing_seconds is None or (is_traced and seconds < estimate.packing_seconds):
        estimate.packing_seconds = seconds
    event.packing = Packing(bits.nbytes, estimate.packing_seconds)
    if not is_traced:
        value = storages.enter(storage_of(bits), storages.ledger.transient)
        storages.hold(value, True)
        event.recipe = Recipe([value], Unpacking(event.info, mask.dtype))
        event.recipe.seconds = estimate.packing_seconds


def _packed_bytes(mask: Tensor) -> int:
    return -(-mask.numel() // 8)


def pack(mask: Tensor) -> Tensor:
    bits = torch.empty(_packed_bytes(mask), dtype=torch.uint8, device="cpu")
    source, target = _array(storage_of(mask), mask.element_size()), _array(storage_of(bits), 1)
    for start in range(0, len(source), _CHUNK):
        target[start // 8 : (start + _CHUNK) // 8] = np.packbits(source[start : start + _CHUNK] != 0)
    return bits


class Unpacking:
    """Stands in a recipe for the call that drew the mask. Its storages are the bits and then the mask."""

    made, written = (), (1,)

    def __init__(self, info: OperatorInfo, dtype: torch.dtype) -> None:
        self.info, self._dtype = info, dtype

    def run(self, storages: Sequence[UntypedStorage]) -> list[UntypedStorage]:
        bits, mask = _array(storages[0], 1), torch.empty(0, dtype=self._dtype, device="cpu").set_(storages[1])
        for number, piece in enumerate(mask.split(_CHUNK)):
            piece.copy_(torch.from_numpy(np.unpackbits(bits[number * _CHUNK // 8 :], count=len(piece))))
        return [storages[1]]


def _array(storage: UntypedStorage, element_size: int) -> np.ndarray:
    return np.frombuffer(memory_at(storage.data_ptr(), storage.nbytes()), f"u{element_size}")
