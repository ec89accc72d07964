"""An NVIDIA GPU as the compute device, with pinned RAM and then the disk behind it."""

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
_LARGEST_CONTEXT = 1024 * MIB


class Cuda(Device):
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)  # The context exists from the first kernel on.
        properties = torch.cuda.get_device_properties(device)
        self.name = properties.name
        self._meter = GpuMeter(str(properties.uuid))
        self._total = torch.cuda.mem_get_info(device)[1]
        self._context = self._peak = 0
        self._ceiling = float("inf")
        self._credit = 0.0
        self.used_bytes()

    def used_bytes(self) -> int:
        reserved = torch.cuda.memory_reserved(self.torch_device)
        used = self._meter.process_bytes()
        if used is None:
            on_gpu = self._total - torch.cuda.mem_get_info(self.torch_device)[0]
            used = reserved + min(max(on_gpu - reserved, 0), _LARGEST_CONTEXT)
        # The context grows as kernels and libraries load, and the allocator's share must shrink to match.
        if used - reserved > self._context:
            self._context = used - reserved
            self._cap_allocator()
        self._peak = max(self._peak, used)
        return used

    def peak_bytes(self) -> int:
        self.used_bytes()
        return max(self._peak, self._context + torch.cuda.max_memory_reserved(self.torch_device))

    def free_bytes(self) -> int:
        free = self._meter.free_bytes()
        return torch.cuda.mem_get_info(self.torch_device)[0] if free is None else free

    def trim(self, thorough: bool = False) -> None:
        torch.cuda.empty_cache()

    def confine(self, comfort: float, ceiling: float) -> None:
        self._ceiling, self._credit = ceiling, 0.0
        self._cap_allocator()

    def _cap_allocator(self) -> None:
        # At its cap the allocator waits for lent blocks and frees its cache before it gives up.
        share = min(max(self._ceiling - self._context, 0) / self._total, 1.0)
        torch.cuda.set_per_process_memory_fraction(float(share), self.torch_device)

    def shortfall(self, nbytes: int, tensor_bytes: int) -> int:
        self._credit -= nbytes
        if self._credit >= 0:
            return 0
        # Free parts of a split block cannot be given back, so they count as taken.
        stats = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        taken = stats["allocated_bytes"]["all"]["current"] + stats["inactive_split_bytes"]["all"]["current"]
        self._credit = self._ceiling - self._context - taken - nbytes
        return int(max(-self._credit, 0))

    def open_tier(self, options: MemoryOptions) -> Tier:
        host_budget = options.host_budget
        if host_budget is None:
            host_budget = available_ram() // (2 * options.local_processes)
        disk = DiskTier(self.torch_device, options.spill_dir, options.spill_cache)
        return StagedTier(self.torch_device, _Streams(self.torch_device), host_budget, disk)

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.torch_device.index]

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        result = call()
        end.record()
        end.synchronize()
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
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def mark(self, lane: Lane) -> object:
        return self._stream(lane).record_event()

    def wait(self, lane: Lane, event: Any) -> None:
        self._stream(lane).wait_event(event)

    def copy(self, lane: Lane, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._stream(lane)):
            target.copy_(source, non_blocking=True)

    def lend(self, lane: Lane, tensor: Tensor) -> None:
        tensor.record_stream(self._stream(lane))

    def _stream(self, lane: Lane) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device) if lane == "compute" else self._copying[lane]
