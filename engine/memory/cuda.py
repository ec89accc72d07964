"""An NVIDIA GPU as the compute device, with pinned RAM and then the disk behind it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..compat.memory import current_stream_handle, release_pinned_cache
from ..spec.budget import MIB
from ..spec.options import MemoryOptions
from .available import available_ram, host_budget_of
from .compaction import Compactor
from .cuda_allocator import PAGE, SMALL, Allocator
from .device import Device, Movable
from .disk import DiskTier
from .nvml import GpuMeter
from .staged import StagedTier
from .streams import Stream
from .tier import Tier
from .transfers import Staging, staging_bytes

# Without a per-process figure, the context is taken as all that the GPU holds beyond our allocator, up to this.
_LARGEST_CONTEXT = 2048 * MIB
# Memory that is mapped and lies between tensors, where no large one fits. Short of that, an allocation is trusted.
_GAPS, _GAPS_SHARE = 128 * MIB, 0.06
# Free memory of this many times a request is trusted to have a block for it. If not, the allocator maps one.
_FREE_PER_REQUEST = 8
# Left unmapped below the cap, for small tensors and a growing context.
_HEADROOM = 3 * PAGE
_CALLS_BETWEEN_READINGS = 256


class Cuda(Device):
    asynchronous = overlaps = True

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self._earlier_device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        self.name = properties.name
        self.shares_ram = bool(properties.is_integrated)
        self._allocator = Allocator(device, properties.total_memory)
        self._meter = GpuMeter(str(properties.uuid))
        self._streams = _CudaStreams(device)
        self._context = self._peak = self._most_reserved = self._last_free = 0
        self._comfort = self._ceiling = math.inf
        self._compactor: Compactor | None = None
        # From the last reading of the allocator: a free block, and the tensors' bytes at its cap and at its limit.
        self._calls_left, self._block_bytes, self._tensors_at_cap, self._tensors_at_limit = 0, 0.0, 0.0, 0.0
        self.used_bytes()

    def used_bytes(self) -> int:
        reserved = self._allocator.stats()["reserved"]
        used = self._meter.process_bytes(at_least=reserved["current"])
        if used is None:
            free, total = torch.cuda.mem_get_info(self.torch_device)
            used = reserved["current"] + min(max(total - free - reserved["current"], 0), _LARGEST_CONTEXT)
        # The context grows as kernels and libraries load, and the allocator's share must shrink to match.
        if used - reserved["current"] > self._context:
            self._context = used - reserved["current"]
            self._cap_allocator()
        # An earlier high-water mark came with the context of its own time.
        if reserved["peak"] != self._most_reserved:
            self._most_reserved = reserved["peak"]
            self._peak = max(self._peak, self._context + self._most_reserved)
        self._peak = max(self._peak, used)
        return used

    def peak_bytes(self) -> int:
        self.used_bytes()
        return self._peak

    def free_bytes(self) -> int:
        # An integrated GPU takes its memory from the RAM, where the page cache gives way.
        free = available_ram() if self.shares_ram else torch.cuda.mem_get_info(self.torch_device)[0]
        allowed = max(self._allocator.own_cap - self._allocator.stats()["reserved"]["current"], 0)
        # Under MIG, NVML may answer for the whole GPU.
        return int(min(free, allowed, self._meter.free_bytes() or free))

    def trim(self, thorough: bool = False) -> None:
        self._streams.before_unmapping()
        torch.cuda.empty_cache()

    def confine(self, comfort: float, ceiling: float) -> None:
        """Only the ceiling is the allocator's cap, so an allocation that passes ``comfort`` never fails."""
        self._comfort, self._ceiling = comfort, ceiling
        self._cap_allocator()
        if self._compactor:
            self._compactor.reset()

    @property
    def has_several_streams(self) -> bool:  # type: ignore[override]
        return bool(self._streams.earlier)

    def follow_stream(self) -> None:
        self._streams.compute()

    def allow_compaction(self, movable: Callable[[], Iterable[Movable]]) -> None:
        self._compactor = Compactor(self._allocator, movable) if self._allocator.is_expandable else None

    def _cap_allocator(self) -> None:
        self._allocator.confine(self._ceiling - self._context)
        self._calls_left = 0

    def shortfall(self, nbytes: int, tensor_bytes: int) -> int:
        # The allocator's figures are slow to read, and the ledger knows how the tensors have changed since.
        self._calls_left -= 1
        self._block_bytes -= nbytes
        if self._calls_left > 0 and (
            self._block_bytes >= 0
            or (
                tensor_bytes + nbytes <= self._tensors_at_cap
                and tensor_bytes + _FREE_PER_REQUEST * nbytes <= self._tensors_at_limit
            )
        ):
            return 0
        self._streams.before_unmapping()
        allocator, cap = self._allocator, self._allocator.cap
        allocated, reserved = (figures["current"] for figures in allocator.stats().values())
        reserved = allocator.shed(reserved)
        if allocated + nbytes > self._comfort - self._context:  # A larger step than was planned for.
            self._comfort = self._context + allocated + nbytes + max(_GAPS, _GAPS_SHARE * (allocated + nbytes))
        limit = min(self._comfort - self._context, cap - _HEADROOM)
        self._calls_left, self._block_bytes = _CALLS_BETWEEN_READINGS, -1
        self._tensors_at_cap = tensor_bytes + cap - allocated - max(_GAPS, _GAPS_SHARE * cap)
        self._tensors_at_limit = tensor_bytes + max(limit, reserved) - allocated
        if (excess := max(allocated + nbytes - cap, reserved - PAGE - cap)) > 0:
            return math.ceil(excess)
        block = limit - PAGE - reserved
        if block < nbytes and nbytes > SMALL and self._compactor:
            block = self._compactor.make_block(nbytes, limit)
            if not block and limit < cap - _HEADROOM:  # The allocator would do this only at its cap.
                self.trim()
        self._block_bytes = block - nbytes - 2 * PAGE
        fits = nbytes <= max(block, cap - PAGE - allocator.stats()["reserved"]["current"])
        # No figure shows whether the gaps between tensors will do. The block stays cached for the real request.
        return 0 if fits or allocator.allocate(nbytes) is not None else PAGE

    def open_tier(self, options: MemoryOptions) -> Tier:
        device, host_budget = self.torch_device, host_budget_of(options, self.shares_ram)
        # The disk's copies have streams of their own, or they would queue behind all that the host has issued since.
        staging = Staging(_CudaStreams(device, sleeps=True), staging_bytes(host_budget))
        disk = DiskTier(device, options.spill_dir, math.inf if options.spill_cache else 0, staging)
        return StagedTier(device, self._streams, host_budget - staging.nbytes, disk)

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.torch_device.index]

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = call()
        end.record()
        end.synchronize()
        # A kernel's first call loads its code into the context. NVML is slow, so it is asked only after a change.
        if (free := torch.cuda.mem_get_info(self.torch_device)[0]) != self._last_free:
            self._last_free = free
            self.used_bytes()
        return result, start.elapsed_time(end) / 1000

    def probed(self, call: Callable[[], Any]) -> tuple[Any, int | None]:
        before = self._allocator.stats()["allocated"]
        result = call()
        after = self._allocator.stats()["allocated"]
        # Either is an upper bound. Resetting the peak would give the exact figure, and spoil the user's own.
        return result, min(after["freed"] - before["freed"], after["peak"] - after["current"])

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def close(self) -> None:
        self.synchronize()
        self.confine(float("inf"), float("inf"))
        self._allocator.close()
        self._compactor = None
        if self._earlier_device is not None:
            torch.cuda.set_device(self._earlier_device)


class _CudaStreams:
    def __init__(self, device: torch.device, sleeps: bool = False) -> None:
        """With ``sleeps``, a thread that waits for an event gives up its core."""
        self._device, self._sleeps = device, sleeps
        self._copying = {"upload": torch.cuda.Stream(device), "download": torch.cuda.Stream(device)}
        self._compute, self._handle = torch.cuda.current_stream(device), current_stream_handle(device.index)
        self.earlier: set[torch.cuda.Stream] = set()  # the caller's streams that were once the current one

    def compute(self) -> torch.cuda.Stream:
        """The current stream. The caller's streams take turns, so that one order holds for all use of memory."""
        if (handle := current_stream_handle(self._device.index)) != self._handle:
            (current := torch.cuda.current_stream(self._device)).wait_stream(self._compute)
            self.earlier.add(self._compute)
            self._compute, self._handle = current, handle
        return self._compute

    def before_unmapping(self) -> None:
        """To unmap a free block, the allocator waits only for the stream that it came from, not for its last user."""
        current = self.compute()
        for stream in self.earlier - {current}:
            stream.wait_stream(current)

    def pinned(self, nbytes: int) -> Tensor | None:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
        return None

    def mark(self, stream: Stream) -> object:
        return self._stream(stream).record_event(torch.cuda.Event(blocking=self._sleeps))

    def wait(self, stream: Stream, event: Any) -> None:
        self._stream(stream).wait_event(event)

    def wait_on_host(self, event: Any) -> None:
        event.synchronize()

    def copy(self, stream: Stream, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._stream(stream)):
            target.copy_(source, non_blocking=True)

    def unpin(self) -> None:
        for stream in self._copying.values():
            stream.synchronize()
        release_pinned_cache()

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def _stream(self, stream: Stream) -> torch.cuda.Stream:
        return self.compute() if stream == "compute" else self._copying[stream]
