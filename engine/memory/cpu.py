"""RAM as the compute device, with the disk behind it."""

import platform
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from ..spec.budget import MIB
from ..spec.options import MemoryOptions
from . import process
from .available import available_ram
from .device import Device
from .disk import DiskTier
from .heap import Heap
from .tier import Tier

# Resident memory is read again after this many bytes of allocations, to notice what grows outside the tensors;
# or after this share of the way to the ceiling, if that is more.
_MOST_CREDIT, _CREDIT_SHARE = 32 * MIB, 0.125
_WORTH_TRIMMING = 8 * MIB
# Of the libraries' pages that are shed, about this much is the code that runs, and is back within an operator.
_RETURNING = 16 * MIB


class Cpu(Device):
    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self.name = f"{platform.node()} {platform.machine()} x{torch.get_num_threads()}"
        self._comfort = self._ceiling = float("inf")
        self._credit = 0.0
        self._overhead = 0  # resident bytes beyond the tensors, just after the last trim
        self._shed_at = 0
        self._returning = self._overhead_returned = 0  # shed pages that are still to come back, and the overhead then
        self._heap = Heap()

    def used_bytes(self) -> int:
        return process.resident_bytes() + self._returning

    def peak_bytes(self) -> int:
        return process.peak_resident_bytes()

    def free_bytes(self) -> int:
        return available_ram()

    def trim(self, thorough: bool = False) -> None:
        process.trim_heap()
        if thorough:
            process.shed_library_pages()

    def confine(self, comfort: float, ceiling: float) -> None:
        self._comfort, self._ceiling, self._credit = min(comfort, ceiling), ceiling, 0.0

    def after_fork(self) -> None:
        self._heap = Heap()

    def reduce_fragmentation(self) -> None:
        self._heap.stock_scraps()

    def shortfall(self, nbytes: int, tensor_bytes: int) -> int:
        self._credit -= nbytes
        if self._credit >= 0:
            return 0
        # Whether malloc will reuse a resident page or touch a new one is unknown, so assume the worst.
        used = process.resident_bytes()
        kept = used - tensor_bytes - self._overhead
        if used + nbytes > self._ceiling or (used + nbytes > self._comfort and kept > _WORTH_TRIMMING):
            used = self._lower(nbytes, tensor_bytes)
        self._returning = min(max(self._overhead_returned - (used - tensor_bytes), 0), self._returning)
        used += self._returning
        self._heap.prepare()
        self._credit = min(self._comfort - used - nbytes, max(_MOST_CREDIT, _CREDIT_SHARE * (self._ceiling - used)))
        return int(max(used + nbytes - self._ceiling, 0))

    def _lower(self, nbytes: int, tensor_bytes: int) -> int:
        process.trim_heap()
        used = process.resident_bytes()
        # Shedding is slow and its pages may be needed again, so it waits for the overhead to have grown.
        if used + nbytes > self._ceiling and used - tensor_bytes > self._shed_at:
            self._shed_at = used - tensor_bytes + 2 * _WORTH_TRIMMING
            process.shed_library_pages()
            used, before = process.resident_bytes(), used
            self._returning = min(max(before - used, 0) + self._returning, _RETURNING)
            self._overhead_returned = used - tensor_bytes + self._returning
        self._overhead = used - tensor_bytes
        return used

    def open_tier(self, options: MemoryOptions) -> Tier:
        free = process.resident_bytes() + available_ram() // options.local_processes
        return DiskTier(
            self.torch_device, options.spill_dir, free * options.spill_cache, host_budget=options.host_budget
        )

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        started = perf_counter()
        return call(), perf_counter() - started

    def probed(self, call: Callable[[], Any]) -> tuple[Any, int | None]:
        if not process.can_trim():
            return call(), None
        # Malloc keeps what the call frees, so that is what a second trim gives back.
        process.trim_heap()
        result, used = call(), process.resident_bytes()
        process.trim_heap()
        return result, max(used - process.resident_bytes(), 0)

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        self._heap.close()
