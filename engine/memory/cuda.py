"""An NVIDIA GPU as the compute device, with pinned RAM and then the disk behind it."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..budget import MIB
from ..options import MemoryOptions
from .available import available_ram
from .device import Device
from .disk import DiskTier
from .nvml import GpuMeter
from .staged import Lane, StagedTier
from .tier import Tier

# Without a per-process figure, the context is taken as all that the GPU holds beyond our allocator, up to this.
_LARGEST_CONTEXT = 2048 * MIB
# The allocator checks its cap against a request, and then maps whole pages of this size.
_PAGE = 20 * MIB
# The allocator's figures are read again after this many bytes of allocations.
_MOST_CREDIT = 64 * MIB
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class Cuda(Device):
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        torch.cuda.set_device(device)
        if not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
            # In fixed segments, one tensor that stays keeps the memory of all its evicted neighbours.
            apply = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
            apply("expandable_segments:True")
        torch.zeros(1, device=device)  # The context exists from the first kernel on.
        properties = torch.cuda.get_device_properties(device)
        self.name = properties.name
        self._meter = GpuMeter(str(properties.uuid))
        self._total = torch.cuda.mem_get_info(device)[1]
        self._streams = _Streams(device)
        self._context = self._peak = self._most_reserved = self._last_free = 0
        self._comfort = self._ceiling = float("inf")
        self._credit = 0.0
        self.used_bytes()

    def used_bytes(self) -> int:
        reserved = torch.cuda.memory_stats_as_nested_dict(self.torch_device)["reserved_bytes"]["all"]
        used = self._meter.process_bytes()
        if used is None:
            on_gpu = self._total - torch.cuda.mem_get_info(self.torch_device)[0]
            used = reserved["current"] + min(max(on_gpu - reserved["current"], 0), _LARGEST_CONTEXT)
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
        free = self._meter.free_bytes()
        return torch.cuda.mem_get_info(self.torch_device)[0] if free is None else free

    def trim(self, thorough: bool = False) -> None:
        torch.cuda.empty_cache()

    def confine(self, comfort: float, ceiling: float) -> None:
        self._comfort, self._ceiling = min(comfort, ceiling), ceiling
        self._cap_allocator()

    @property
    def _cap(self) -> float:
        return max(self._ceiling - self._context - _PAGE, 0)

    def _cap_allocator(self) -> None:
        # At its cap the allocator waits for lent blocks and frees its cache before it gives up.
        torch.cuda.set_per_process_memory_fraction(min(self._cap / self._total, 1.0), self.torch_device)
        self._credit = 0.0

    def shortfall(self, nbytes: int, tensor_bytes: int) -> int:
        self._credit -= nbytes
        if self._credit >= 0:
            return 0
        stats = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        allocated, active, reserved = (
            stats[f"{kind}_bytes"]["all"]["current"] for kind in ("allocated", "active", "reserved")
        )
        # What is freed while a copy is queued stays taken, so a host that ran ahead would fill the GPU.
        if active - allocated > _MOST_CREDIT and self._context + active + nbytes > self._comfort:
            self._streams.drain()
        spare = self._cap - _PAGE - reserved - nbytes
        self._credit = min(max(spare, 0), _MOST_CREDIT)
        if allocated + nbytes > self._cap:
            return int(allocated + nbytes - self._cap)
        return 0 if spare >= 0 or self._can_allocate(nbytes) else _PAGE

    def _can_allocate(self, nbytes: int) -> bool:
        """No figure shows whether the gaps between tensors will do. The block stays cached for the real request."""
        try:
            torch.UntypedStorage(nbytes, device=self.torch_device)
        except torch.OutOfMemoryError:
            return False
        return True

    def open_tier(self, options: MemoryOptions) -> Tier:
        host_budget = options.host_budget
        if host_budget is None:
            host_budget = available_ram() // (2 * options.local_processes)
        disk = DiskTier(self.torch_device, options.spill_dir, options.spill_cache)
        return StagedTier(self.torch_device, self._streams, host_budget, disk)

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

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def close(self) -> None:
        self.synchronize()
        self.confine(float("inf"), float("inf"))


class _Streams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copying = {"upload": torch.cuda.Stream(device), "download": torch.cuda.Stream(device)}

    def pinned(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def mark(self, lane: Lane) -> object:
        return self._stream(lane).record_event()

    def wait(self, lane: Lane, event: Any) -> None:
        self._stream(lane).wait_event(event)

    def wait_on_host(self, event: Any) -> None:
        event.synchronize()

    def copy(self, lane: Lane, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._stream(lane)):
            target.copy_(source, non_blocking=True)

    def lend(self, lane: Lane, tensor: Tensor) -> None:
        tensor.record_stream(self._stream(lane))

    def drain(self) -> None:
        for stream in self._copying.values():
            stream.synchronize()

    def _stream(self, lane: Lane) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device) if lane == "compute" else self._copying[lane]
