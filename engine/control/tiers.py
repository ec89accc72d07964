"""How much RAM a plan may fill, how fast the disk is, and whether the disk is large enough."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..memory.available import host_budget_of
from ..memory.disk import DiskTier, page_cache_bytes
from ..memory.spill_dir import choose_spill_dir
from ..memory.spill_file import Void, disk_space
from ..memory.staged import StagedTier
from ..memory.transfers import staging_bytes
from ..planning.costs import Costs
from ..planning.timeline import live_bytes
from ..profiling.hardware import disk_speed
from ..runtime.runtime import Runtime
from ..spec.budget import MIB, format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies.problem import Problem
from .decision import Decision

# What is available changes, also between a dry run and the job, so a plan leaves a little of a default unused.
_OF_DEFAULT = 0.95
# A spill file keeps the places of slots that were given back, and some of them fit no later one.
_FRAGMENTS, _FIRST_SEGMENTS = 1.25, 128 * MIB
# A plan is made from timings, so that of the next run may store more.
_REPLANNED = 1.25


class Tiers:
    def __init__(self, runtime: Runtime, options: MemoryOptions, free_bytes: int, for_other_gpu: bool) -> None:
        """``free_bytes`` is what this process may take of the device, whatever its budget."""
        self._runtime, self._options, self._free = runtime, options, free_bytes
        self._host_budget = host_budget_of(options, runtime.device.shares_ram)
        self._is_ram_unknown = for_other_gpu and options.host_budget is None
        self._checked_bytes = 0

    def costs_for(self, problem: Problem, floor: int, most_bytes: float) -> Costs:
        """With the size of the RAM tier, and the disk's speed if that may not do. The process takes ``most_bytes``."""
        if self._is_ram_unknown:
            return problem.costs
        options, trace = self._options, problem.one_pass
        tensors = int(live_bytes(trace, False).max(initial=0)) + sum(p.nbytes + sum(p.states) for p in trace.parameters)
        if problem.costs.overlaps:
            share = _OF_DEFAULT if options.host_budget is None else 1
            host_bytes = share * (self._host_budget - staging_bytes(self._host_budget))
        else:
            process_bytes = min(floor + tensors, most_bytes)
            host_bytes = page_cache_bytes(self._free * options.spill_cache, process_bytes, options.host_budget)
        costs = replace(problem.costs, host_bytes=int(host_bytes))
        return replace(costs, disk=disk_speed(options) / options.local_processes) if tensors > host_bytes else costs

    def check_disk(self, decision: Decision) -> None:
        """Raise BudgetTooSmall if the disk cannot hold a plan's copies, those in the page cache included."""
        outcome = decision.outcome
        nbytes = outcome.disk_bytes + (0 if decision.problem.costs.overlaps else outcome.host_bytes)
        if nbytes > self._checked_bytes:
            if _with_margin(nbytes) > self._space():
                raise self._refusal("the plan", int(_REPLANNED * nbytes))
            self._checked_bytes = nbytes

    def discard_overflow(self) -> Void:
        """From now on, lose what the disk cannot take. For a process whose tensors are thrown away."""
        self._disk.void = self._disk.void or Void()
        return self._disk.void

    @contextmanager
    def sizing_the_model(self) -> Iterator[None]:
        """A model that the disk cannot hold is built to its end, so that the refusal can say what it needs."""
        if self._disk.void:
            yield
            return
        void = self.discard_overflow()
        try:
            yield
        except Exception:  # What was lost reads as zeros, which a model may refuse.
            if not void.peak_bytes:
                raise
        finally:
            self._disk.void = None
            void.close()
        if void.peak_bytes:
            more = " Training can need three times as much, for AdamW's state, and room for activations."
            raise self._refusal("building the model", self._space() + void.peak_bytes, more)

    @property
    def _disk(self) -> DiskTier:
        tier = self._runtime.storages.tier
        assert isinstance(tier, DiskTier | StagedTier)
        return tier.overflow if isinstance(tier, StagedTier) else tier

    @property
    def _folder(self) -> Path:
        return choose_spill_dir(self._options.spill_dir)

    def _space(self) -> int:
        return disk_space(self._folder, self._options.local_processes)

    def _refusal(self, work: str, nbytes: int, more: str = "") -> BudgetTooSmall:
        count = self._options.local_processes
        needed, space = format_bytes(count * _with_margin(nbytes), round_up=True), format_bytes(count * self._space())
        keys = "budget or host_budget" if self._runtime.device.overlaps else "budget"
        return BudgetTooSmall(
            f"The disk that holds spill_dir={self._folder} is too small: {work} needs {needed} there, and it has "
            f"{space}.{more} Free some space, set spill_dir to a larger disk, or raise {keys}."
        )


def _with_margin(nbytes: int) -> int:
    return int(nbytes * _FRAGMENTS) + _FIRST_SEGMENTS
