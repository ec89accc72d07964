"""Measure what transfers and arithmetic cost on this machine, and remember it in the user's cache."""

import math
import os
import platform
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from ..compat.memory import CAN_SWAP
from ..memory.available import usable_cores
from ..memory.device import Device
from ..memory.disk import DiskTier
from ..memory.spill_dir import choose_spill_dir
from ..memory.tier import Slot, Tier, memory_at, untouched_memory
from ..planning.costs import Costs
from ..residency.trace import PIECE
from ..spec.errors import TightfitError
from ..spec.options import Hardware, MemoryOptions
from ..spec.words import SECONDS_A_DAY
from .cache import recall, remember

_PROBE = 2 * PIECE
_ROUNDS = 4
# Transfers go round more slots than the processor's cache holds, as a job's do.
_SLOTS = 12
_FORMAT = 4
# The first few jobs each measure, and the best rates stay, so that one busy moment does not spoil every later plan.
_JOBS = 5
_DISK_PROBES, _SLOW_DISK = 24, 0.5e9
_RATES = ("upload", "download", "stream", "memory", "flops")
# For what a description of another GPU leaves out: operations for each byte of its memory, and PCIe 4.0's link.
_USUAL_INTENSITY, _USUAL_LINK_GBPS = 200, 24.0


def machine_costs(device: Device, options: MemoryOptions) -> Costs:
    """Figures given under ``hardware`` win over measured ones."""
    given = options.hardware
    costs = _described(given) if given.is_other_gpu else _remembered(device, options)
    spare_core = usable_cores() // options.local_processes > torch.get_num_threads()
    costs = replace(costs, spare_core=spare_core, copies_replays=not CAN_SWAP)
    if given.upload_gbps is not None:
        costs = replace(costs, upload=given.upload_gbps * 1e9, overlaps=True)
    if given.download_gbps is not None:
        costs = replace(costs, download=given.download_gbps * 1e9, overlaps=True)
    return costs


def disk_speed(options: MemoryOptions) -> float:
    """Bytes per second, reads and writes together, of the disk itself."""
    if options.hardware.disk_gbps is not None:
        return options.hardware.disk_gbps * 1e9
    try:
        return _speed_of(choose_spill_dir(options.spill_dir))
    except TightfitError:  # A job that needs the disk is told what is wrong with it then.
        return _SLOW_DISK


@cache
def _speed_of(folder: Path) -> float:
    """The best of the last few figures. One a day is added, since all may be from a time when the disk was busy."""

    def parse(stored: dict) -> tuple[list[float], float]:
        return list(map(float, stored["speeds"])), float(stored["time"])

    key = (_FORMAT, platform.node(), folder.stat().st_dev)
    speeds, measured_at = recall("disks", key, parse) or ([], 0.0)
    if len(speeds) < _JOBS or abs(time.time() - measured_at) > SECONDS_A_DAY:
        speeds = [*speeds, _measure_disk(folder)][-_JOBS:]
        remember("disks", key, {"speeds": speeds, "time": time.time()})
    return max(speeds)


def _measure_disk(folder: Path) -> float:
    """Blocks that were written before, as a job's are from its second step on, and bytes that do not compress."""
    memory = untouched_memory(PIECE)
    memory_at(memory.data_ptr(), PIECE)[:] = os.urandom(PIECE)
    with closing(DiskTier(memory.device, str(folder))) as tier:
        places = [tier.take(PIECE, is_cached=False) for _ in range(_DISK_PROBES)]

        def seconds(is_write: bool) -> float:
            started = time.monotonic()
            for transfer in [tier.transfers.start(place, range(PIECE), memory, is_write) for place in places]:
                transfer.finish()
            return time.monotonic() - started

        seconds(is_write=True)
        return 2 * PIECE * len(places) / (seconds(is_write=True) + seconds(is_write=False))


def _described(given: Hardware) -> Costs:
    card = given.card
    memory, flops = (given.memory_gbps or 0) * 1e9, (given.tflops or 0) * 1e12
    memory = memory or (card.bandwidth if card else flops / _USUAL_INTENSITY)
    flops = flops or (card.flops() if card else memory * _USUAL_INTENSITY)
    link = (card.link_gbps if card else given.upload_gbps or given.download_gbps or _USUAL_LINK_GBPS) * 1e9
    return Costs(link, link, link, memory, flops, overlaps=True, card=None if given.tflops else card)


def _remembered(device: Device, options: MemoryOptions) -> Costs:
    key = (_FORMAT, device.name, torch.__version__, options.spill_dir, options.host_budget)

    def parse(stored: dict) -> tuple[Costs, int]:
        figures: dict[str, Any] = {name: float(stored[name]) for name in (*_RATES, "launch")}
        return Costs(**figures, overlaps=device.overlaps), int(stored["jobs"])

    earlier, jobs = recall("costs", key, parse) or (None, 0)
    if earlier and jobs >= _JOBS:
        return earlier
    costs = _measure_kernels(device)
    try:
        if device.overlaps:
            with closing(device.open_tier(options)) as tier:
                costs = _measure_link(device, tier, costs)
        else:
            with closing(DiskTier(device.torch_device, options.spill_dir, ram_bytes=math.inf)) as files:
                costs = _measure_page_cache(device, files, costs)
    except TightfitError:
        return costs  # A job that never spills needs no disk, and one that does is told what is wrong with it then.
    if earlier:
        costs = replace(costs, **{rate: max(getattr(costs, rate), getattr(earlier, rate)) for rate in _RATES})
    remember("costs", key, {name: getattr(costs, name) for name in (*_RATES, "launch")} | {"jobs": jobs + 1})
    return costs


def _measure_kernels(device: Device) -> Costs:
    """A GPU's probes are larger than its cache and take longer than their launch."""
    is_gpu = device.torch_device.type == "cuda"
    side, nbytes, dtype = (2048, 8 * _PROBE, torch.float16) if is_gpu else (512, _PROBE, torch.float32)
    square = torch.ones(side, side, dtype=dtype, device=device.torch_device)
    flat = torch.ones(nbytes // 4, device=device.torch_device)
    one = flat[:1]
    launch = min(device.timed(lambda: one.mul_(1.0))[1] for _ in range(4 * _ROUNDS)) if device.asynchronous else 0.0
    memory = 2 * nbytes / _each(device, lambda: flat.mul_(1.0))
    flops = 2 * side**3 / _each(device, lambda: square @ square)
    return Costs(memory / 2, memory / 2, memory / 2, memory, flops, launch, overlaps=device.overlaps)


def _measure_page_cache(device: Device, tier: Tier, costs: Costs) -> Costs:
    slots = [tier.allocate(_PROBE) for _ in range(_SLOTS)]
    for slot in slots:
        slot.write_zeros()
        slot.finish_copies()

    def update_in_place(slot: Slot) -> None:
        with slot.window(0, _PROBE, write=True) as piece:
            piece.view(torch.float32).mul_(1.0)

    streams = [_seconds(device, (update_in_place, slot)) for slot in slots]
    downloads, uploads = [], []
    for slot in slots:
        storage = torch.ones(_PROBE // 4, device=device.torch_device).untyped_storage()
        downloads.append(_seconds(device, (slot.write, storage), (slot.vacate, storage)))
        uploads.append(_seconds(device, (slot.fetch, storage), (slot.wait, storage)))
        slot.vacate(storage)
    upload, download, stream = (_PROBE / median(seconds) for seconds in (uploads, downloads, streams))
    return replace(costs, upload=upload, download=download, stream=stream)


def _measure_link(device: Device, tier: Tier, costs: Costs) -> Costs:
    """Both ways at once, as in a step: they share the host's memory, and are slower together than alone."""
    nbytes = int(min(2 * _PROBE, tier.room_bytes // PIECE * PIECE // 2))
    if not nbytes:  # The probes would go to the disk.
        link = _USUAL_LINK_GBPS * 1e9
        return replace(costs, upload=link, download=link, stream=link)
    leaving, arriving = (torch.ones(nbytes // 4, device=device.torch_device).untyped_storage() for _ in range(2))
    out, back = tier.allocate(nbytes), tier.allocate(nbytes)
    back.write(arriving)

    def exchange() -> None:
        back.vacate(arriving)
        out.write(leaving)
        back.fetch(arriving)
        back.wait(arriving)

    rate = nbytes / _each(device, exchange)
    return replace(costs, upload=rate, download=rate, stream=rate)


def _each(device: Device, call: Callable[[], object]) -> float:
    """The seconds of one call. On a GPU many are queued in a row, which hides the wait at the end."""
    row = 16 if device.torch_device.type == "cuda" else 1
    return min(_seconds(device, *[(call,)] * row) for _ in range(_ROUNDS)) / row


def _seconds(device: Device, *calls: tuple) -> float:
    device.synchronize()
    started = perf_counter()
    for function, *args in calls:
        function(*args)
    device.synchronize()
    return perf_counter() - started
