"""Measure what transfers and arithmetic cost on this machine, and remember it in the user's cache."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

import torch

from ..compat.memory import CAN_SWAP
from ..memory.available import usable_cores
from ..memory.device import Device
from ..memory.tier import Slot, Tier
from ..planning.costs import Costs
from ..residency.trace import PIECE
from ..spec.errors import TightfitError
from ..spec.options import Hardware, MemoryOptions
from .cache import recall, remember

_PROBE = 2 * PIECE
_ROUNDS = 4
# Transfers go round more slots than the processor's cache holds, as a job's do.
_SLOTS = 12
_FORMAT = 3
# The first few jobs each measure, and the best rates stay, so that one busy moment does not spoil every later plan.
_JOBS = 5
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


def _described(given: Hardware) -> Costs:
    memory = given.memory_gbps * 1e9 if given.memory_gbps else (given.tflops or 0) * 1e12 / _USUAL_INTENSITY
    flops = given.tflops * 1e12 if given.tflops else memory * _USUAL_INTENSITY
    link = (given.upload_gbps or given.download_gbps or _USUAL_LINK_GBPS) * 1e9
    return Costs(link, link, link, memory, flops, overlaps=True)


def _remembered(device: Device, options: MemoryOptions) -> Costs:
    key = (_FORMAT, device.name, torch.__version__, options.spill_dir, options.spill_cache, options.host_budget)

    def parse(stored: dict) -> tuple[Costs, int]:
        figures: dict[str, Any] = {name: float(stored[name]) for name in (*_RATES, "launch")}
        return Costs(**figures, overlaps=device.overlaps), int(stored["jobs"])

    earlier, jobs = recall("costs", key, parse) or (None, 0)
    if earlier and jobs >= _JOBS:
        return earlier
    costs = _measure_kernels(device)
    try:
        with closing(device.open_tier(options)) as tier:
            costs = (_measure_link if device.overlaps else _measure_disk)(device, tier, costs)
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


def _measure_disk(device: Device, tier: Tier, costs: Costs) -> Costs:
    slots = [tier.allocate(_PROBE) for _ in range(_SLOTS)]
    for slot in slots:
        slot.write_zeros()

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
    nbytes = 2 * _PROBE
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
