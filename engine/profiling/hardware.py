"""Measure what transfers and arithmetic cost on this machine, and remember it in the user's cache."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from statistics import median
from time import perf_counter

import torch

from ..memory.available import usable_cores
from ..memory.device import Device
from ..memory.tier import CAN_SWAP, Slot, Tier
from ..planning.costs import Costs
from ..residency.trace import PIECE
from ..spec.errors import TightfitError
from ..spec.options import MemoryOptions
from ..spec.paths import cache_folder, replace_text

_PROBE = 2 * PIECE
_ROUNDS = 4
# Transfers go round more slots than the processor's cache holds, as a job's do.
_SLOTS = 12
_FORMAT = 2
# The first few jobs each measure, and the best rates stay, so that one busy moment does not spoil every later plan.
_JOBS = 5
_RATES = ("upload", "download", "stream", "update", "flops")


def machine_costs(device: Device, options: MemoryOptions) -> Costs:
    """Figures given under ``hardware`` win over measured ones."""
    costs, given = _remembered(device, options), options.hardware
    costs = replace(costs, spare_core=usable_cores() // options.local_processes > torch.get_num_threads())
    costs = replace(costs, copies_replays=not CAN_SWAP)
    if given.upload_gbps is not None:
        costs = replace(costs, upload=given.upload_gbps * 1e9)
    if given.download_gbps is not None:
        costs = replace(costs, download=given.download_gbps * 1e9)
    if given.upload_gbps is not None or given.download_gbps is not None:
        costs = replace(costs, stream=1 / (1 / costs.upload + 1 / costs.download), overlaps=True)
    if given.tflops is not None:
        costs = replace(costs, flops=given.tflops * 1e12, update=given.tflops * 1e12 / 20)
    return costs


def _remembered(device: Device, options: MemoryOptions) -> Costs:
    key = (_FORMAT, device.name, torch.__version__, options.spill_dir, options.spill_cache, options.host_budget)
    file = cache_folder() / f"costs-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    try:
        stored = json.loads(file.read_text())
        earlier, jobs = Costs(**stored["costs"]), int(stored["jobs"])
    except (OSError, ValueError, TypeError, KeyError):
        earlier, jobs = None, 0
    if earlier and jobs >= _JOBS:
        return earlier
    costs = _measure_arithmetic(device)
    try:
        with closing(device.open_tier(options)) as tier:
            costs = _measure_transfers(device, tier, costs)
    except TightfitError:
        return costs  # A job that never spills needs no disk, and one that does is told what is wrong with it then.
    if earlier:
        costs = replace(costs, **{rate: max(getattr(costs, rate), getattr(earlier, rate)) for rate in _RATES})
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_text(file, json.dumps({"costs": asdict(costs), "jobs": jobs + 1}))
    return costs


def _measure_arithmetic(device: Device) -> Costs:
    side = 2048 if device.asynchronous else 512
    square = torch.ones(side, side, device=device.torch_device)
    flat = torch.ones(_PROBE // 4, device=device.torch_device)
    update = _PROBE / _least(device, lambda: flat.mul_(1.0))
    flops = 2 * side**3 / _least(device, lambda: square @ square)
    return Costs(update, update, update, update, flops, overlaps=device.asynchronous)


def _measure_transfers(device: Device, tier: Tier, costs: Costs) -> Costs:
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


def _least(device: Device, call: Callable[[], object]) -> float:
    return min(_seconds(device, (call,)) for _ in range(_ROUNDS))


def _seconds(device: Device, *calls: tuple) -> float:
    device.synchronize()
    started = perf_counter()
    for function, *args in calls:
        function(*args)
    device.synchronize()
    return perf_counter() - started
