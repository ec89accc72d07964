"""Trace and plan passes ahead of training, in a process that is thrown away.

So the minimum, and a plan for the longest batch, are known before the first step, and nothing has to be undone.
On the CPU that process is a fork of the one that trains. CUDA does not survive a fork, so for a GPU the command forks
before it starts CUDA, and that process builds a model of its own.
"""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy.random
from torch import Tensor

from ..compat.operator_traits import CUDNN_DROPOUT_STATE
from ..profiling.attributes import Attributes
from ..profiling.forking import call_in_fork
from ..profiling.reachable import reachable
from ..profiling.trials import Trials
from ..residency.trace import Trace
from ..runtime.estimates import Measured
from ..runtime.tiling.rule import ChainFinder
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall
from .decision import Leanest
from .kinds import PassKind, Recording
from .limits import FIRST_CALLS
from .refusal import on_products
from .tiling import Chains

if TYPE_CHECKING:
    from .controller import Controller

T = TypeVar("T")
Forward = Callable[[], Tensor]
# A first pass is slowed by cold caches. One with fewer bytes and fewer operators is run again, for its times.
_SMALL_BYTES, _SMALL_OPERATORS = 2 * 2**30, 2000
_WORTH_NAMING = 0.95
# What a fork may take of the machine beyond the budget, as a share of it, before tensors make way.
_SLACK = 0.02


@dataclass(frozen=True)
class Work:
    """What a dry run runs."""

    forwards: Sequence[Forward]  # each returns the loss
    sizes: Sequence[int] | None = None  # ranks their inputs
    validate: Callable[[], None] | None = None  # other work that must fit too
    notes: Callable[[], Any] = lambda: None  # what else the caller wants to know of them, as something that pickles
    prepare: Callable[[], object] = lambda: None  # comes first


@dataclass
class Findings:
    """What a dry run hands to the process that trains."""

    kind: PassKind | None  # decided, unless there is a refusal
    refusal: BudgetTooSmall | None
    chains: Chains
    share_bytes: float
    floor: int
    floor_growth: int
    peak: int
    measured: Measured
    has_met_other_layouts: bool
    notes: Any


class _ChainsFound(Exception):
    """Ends a pass after its forward, which has shown its chains."""


def in_fork(controller: "Controller", function: Callable[[], T]) -> T | None:
    """Call a function that uses the model in a fork, within the budget. None on a GPU, or if it fails there."""
    runtime, limits = controller.runtime, controller.limits
    device = runtime.device
    if device.asynchronous:
        return None
    with runtime.interceptor.paused():
        # This process keeps its tensors while the fork fills a budget of its own.
        spare = max(device.free_bytes() + device.used_bytes() - limits.process.size, 0)
        runtime.ledger.evict(int(runtime.ledger.resident_bytes - spare - _SLACK * limits.process.size))
        limits.make_space(FIRST_CALLS)
        device.trim(thorough=limits.decision is None)
    peak = limits.peak()

    def run() -> tuple[T, int]:
        runtime.take_over_after_fork(device.open_tier(controller.options))
        limits.tiers.discard_overflow()
        limits.dry_run_peak = peak
        return function(), limits.peak()

    result, limits.dry_run_peak = call_in_fork(run) or (None, limits.dry_run_peak)
    return result


class DryRun:
    def __init__(self, controller: "Controller", work: Work) -> None:
        self._controller, self._work = controller, work
        self._runtime, self._limits, self._plans = controller.runtime, controller.limits, controller.plans

    def run(self) -> Findings:
        """In a process that will not train, or for passes with no side effects."""
        self._work.prepare()
        limits, plans, kind, refusal = self._limits, self._plans, None, None
        limits.measure_floor()
        floor, reached = limits.process.floor, limits.reached()
        try:
            kind = self._plan()
        except BudgetTooSmall as error:
            refusal = self._with_advice(error, reached)
        if self._work.validate:
            needed = limits.largest_operator(self._work.validate)
            minimum = limits.process.budget_for(needed)
            if needed > limits.process.room and minimum > ((refusal and refusal.minimum_bytes) or 0):
                least = kind.decision.minimum_bytes if kind and kind.decision else 0
                kind, refusal = None, limits.refusal(" for validation", needed, least)
            elif kind and kind.decision:
                kind.decision = replace(kind.decision, minimum_bytes=max(kind.decision.minimum_bytes, minimum))
        return Findings(
            kind,
            refusal,
            plans.chains,
            limits.share_bytes,
            limits.process.floor,
            limits.process.floor - floor,
            limits.peak(),
            self._runtime.kernels.estimates.measured(),
            self._runtime.storages.has_met_other_layouts,
            self._work.notes(),
        )

    def _plan(self) -> PassKind:
        plans = self._plans
        while True:
            kind = self._trace()
            self._limits.measure_floor()
            with self._runtime.interceptor.paused():
                plans.decide(kind)
            if kind.decision:
                self._controller.report.note_plan(kind.decision)
            if not (kind := plans.kinds[None]).needs_trace:
                return kind

    def _trace(self) -> PassKind:
        """Passes that have only found their chains are traced again, in tiles."""
        while True:
            with self._runtime.interceptor.paused():
                recording = self._plans.recording(
                    None, None, max(self._work.sizes or (), default=math.inf), is_driven=True
                )
            with suppress(_ChainsFound):
                self._trace_all(recording)
            if self._plans.keep(recording.kind):
                return recording.kind

    def _trace_all(self, recording: Recording) -> None:
        """Trace the first pass, and those later ones that may run other operators or larger tensors."""
        controller, runtime, forwards, sizes = self._controller, self._runtime, self._work.forwards, self._work.sizes
        assert self._plans.drive
        passes, traces = self._plans.drive.shape.passes, recording.kind.traces
        is_share = controller.options.budget.share is not None  # of the peak of the first steps, as they come
        trials = Trials(sizes or [0] * len(forwards), passes, self._plans.steps * passes, in_order=is_share)
        with runtime.interceptor.paused():
            objects = reachable(controller.tensors.model) if runtime.kernels.are_real else ()
            state = Attributes([random, numpy.random, *objects])
        while trials.todo:
            place = trials.todo.pop(0)
            forward = partial(_until_chains_show, forwards[place], recording.kind)
            trace, is_first = controller.trace(recording, forward), not traces
            is_quick = runtime.device.asynchronous or _is_small(trace)
            repeats = bool(traces) and _outline(trace) == _outline(traces[-1])
            is_better = bool(traces) and _seeds_cudnn(traces[-1]) and (not sizes or sizes[place] >= sizes[0])
            traces[len(traces) - (repeats or is_better) :] = [trace]
            with runtime.interceptor.paused():
                may_branch = trace.reads_data and not repeats and (is_quick or trace.reads_activations)
                may_differ = not sizes or may_branch or any(state.changed())
            if not runtime.kernels.are_real:
                trials.todo.clear()
            elif not may_differ:
                may_lack_mask = trace.reads_data and place != trials.fullest
                trials.skip_the_like_of(place, again=may_lack_mask or (is_first and is_quick))
            trace.number = trials.number(place)

    def _with_advice(self, refusal: BudgetTooSmall, reached: int) -> BudgetTooSmall:
        """Add to a refusal what budget would do if matrix products and convolutions were tiled too."""
        plans, share = self._plans, self._controller.options.budget.share
        if plans.splits_products or not (plans.chains.found or self._runtime.interceptor.tiler.unsplit_bytes):
            return refusal
        with self._runtime.interceptor.paused():
            least = Leanest.of(plans.problem(plans.kinds[None])).share_bytes if share else refusal.minimum_bytes
        floor, plans.chains, plans.splits_products = self._limits.process.floor, Chains(), True
        plans.kinds.clear()
        kind = self._trace()
        self._limits.process.floor = floor
        with self._runtime.interceptor.paused():
            lower = Leanest.of(plans.problem(kind)).share_bytes if share else plans.minimum(kind, reached)
        if lower > _WORTH_NAMING * (least or 0):
            return refusal
        percent = share and f"{math.ceil(100 * share * lower / self._limits.share_bytes)}%"
        gain = f"and the minimum is about {percent or format_bytes(lower, round_up=True)}"
        return BudgetTooSmall(f"{refusal}{on_products(gain)}", refusal.minimum_bytes)


def _until_chains_show(forward: Forward, kind: PassKind) -> Tensor:
    loss = forward()
    if isinstance(kind.rule, ChainFinder) and kind.rule.has_deferred:
        raise _ChainsFound
    return loss


def _is_small(trace: Trace) -> bool:
    return len(trace.operators) < _SMALL_OPERATORS and sum(s.nbytes for s in trace.storages) < _SMALL_BYTES


def _outline(trace: Trace) -> tuple[list[str], list[int]]:
    return [operator.name for operator in trace.operators], [storage.nbytes for storage in trace.storages]


def _seeds_cudnn(trace: Trace) -> bool:
    """Whether the pass seeds cuDNN's dropout. Only a first pass does, so no later one would follow its plan."""
    return any(CUDNN_DROPOUT_STATE in operator.name for operator in trace.operators)
