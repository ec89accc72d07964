"""Hold the process to its budget: before there is a plan, under one, and while the job ends."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from ..memory.process import library_bytes
from ..planning.costs import Costs
from ..profiling.shape_only import ShapeOnly
from ..runtime.runtime import Runtime
from ..spec.budget import MIB
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies.problem import Problem
from .budget import ProcessBudget
from .decision import STRAYS, Decision
from .refusal import refusal
from .tiers import Tiers

# A kernel's first call takes more than its later ones.
FIRST_CALLS = 32 * MIB
# The bytes of tensors that may stay resident beside an operator's own, while the peak to come is not known.
_LEAN = 32 * MIB
# The floor that a pass by shapes does not show, since it runs no large kernel.
_UNSEEN_FLOOR = 64 * MIB
# On a GPU, kernels and libraries load into the context at their first calls, beside what the allocator holds by then.
_GPU_FIRST_CALLS = 1024 * MIB
# What a GPU's floor does not show after a pass: the optimizer's kernels, and the allocator's partly used pages.
_GPU_UNSEEN_FLOOR = 96 * MIB
# Eviction on demand leaves more gaps in a GPU's memory than a plan does, so it gets this much of a share.
_UNPLANNED_ON_GPU = 0.92
# Of a GPU that is only described: its size unless the budget says, and a usual context with its libraries.
_ANY_GPU, _GPU_CONTEXT = 2**40, 700 * MIB
# These strategies do not adapt to a budget, so nothing before their plan should set a higher peak than it does.
_OWN_PEAK = ("offload", "checkpoint", "gpipe")


class _Phase(Enum):
    """Decides what happens when an operator does not fit, and nothing more can be evicted."""

    PLANNING = auto()  # go on by shapes alone, to find the minimum
    TRAINING = auto()  # refuse
    ENDING = auto()  # let it run: the last checkpoint and the report are being written


class Limits:
    def __init__(self, runtime: Runtime, options: MemoryOptions, for_other_gpu: bool, owns_process: bool) -> None:
        """``for_other_gpu`` runs the model by its shapes from the start."""
        self._runtime, self._options, self._device = runtime, options, runtime.device
        self._earlier_peak = 0 if owns_process else self._device.peak_bytes()
        self.dry_run_peak = 0  # of the job's other process, which counts as this one's
        self.exit_bytes = 0  # of the libraries, which their destructors read as a script's process ends
        self._exit_peak = 0
        sharers = 1 if self._device.asynchronous else options.local_processes  # Each has a GPU to itself.
        self._free = self._device.used_bytes() + self._device.free_bytes() // sharers
        self.tiers = Tiers(runtime, options, self._free, for_other_gpu)
        most = card.usable_bytes if (card := options.hardware.card) else _ANY_GPU if for_other_gpu else self._free
        self.process = ProcessBudget(options.budget.size or (most if for_other_gpu else min(most, self._free)))
        self.process.is_gpu_share = bool(options.budget.share) and (for_other_gpu or self._device.asynchronous)
        self.share_bytes = self._comfort = math.inf
        self.predicted_peak: int | None = None
        self.decision: Decision | None = None  # the one that is followed
        self.has_updated: Callable[[], bool] = lambda: False  # whether the step under way has changed a weight
        self._is_thrashing = self._is_over = self._must_finish = self._needs_confining = False
        self._for_other_gpu = for_other_gpu
        self._phase = _Phase.PLANNING
        runtime.storages.on_exhausted = self._on_exhausted
        self.before_plan()
        if for_other_gpu:
            self._go_by_shapes(0)

    @property
    def is_by_shapes(self) -> bool:
        """Whether large operators are run by their shapes alone, so that their results and times mean nothing."""
        return not self._runtime.kernels.are_real

    @property
    def budget_bytes(self) -> int | None:
        """The budget for the whole process. For a share, that is known only once a pass is traced."""
        if self._options.budget.share is None:
            return None if self.process.size == _ANY_GPU else self.process.size
        if self.share_bytes == math.inf:
            return None
        if self.decision is None:
            return int(self.process.floor + self.share_bytes)
        outcome = self.decision.outcome
        tensors = int(self.share_bytes) + outcome.peak_with_workspace - outcome.peak
        comfort = self.process.comfort(self._expected_peak(tensors))
        return self.process.budget_for(comfort - self.process.floor, self.predicted_peak or 0)

    def peak(self) -> int:
        """The job's peak so far. What a script's process took before the job is not held against the budget."""
        if self._for_other_gpu:
            return 0
        peak = self._device.peak_bytes()
        return max(peak if peak > self._earlier_peak else self._device.used_bytes(), self.dry_run_peak)

    def reached(self) -> int:
        """The peak so far or at the exit, or more than the budget if an operator was found not to fit in it."""
        return max(self.peak(), self._exit_peak, self.process.size + 1 if self._is_over else 0)

    def is_passed(self) -> bool:
        return self.reached() > self.process.size

    # Before there is a plan

    def before_plan(self) -> None:
        """Set the limits for work whose peak is not known yet."""
        reached, ledger = self.peak(), self._runtime.ledger
        # A budget that is passed already is refused, but only a trace can tell what would work.
        is_passed = reached > self.process.size
        self._ceiling = ProcessBudget(self._free if is_passed else min(self.process.size, self._free)).ceiling
        self._is_lean = is_passed or self._options.budget.share is not None or self._options.strategy.name in _OWN_PEAK
        if not self.is_by_shapes:
            floor = self._device.used_bytes() - ledger.resident_bytes
            room = self._ceiling - floor - _GPU_FIRST_CALLS if self._device.asynchronous else math.inf
            ledger.limit = _LEAN if self._is_lean else max(room, _LEAN)
            self._device.confine(reached if self._is_lean else math.inf, self._ceiling - FIRST_CALLS)

    def before_trace(self, is_dry_run: bool, is_driven: bool) -> Callable[[int], None]:
        """Returns a function to be told how many bytes the pass keeps alive, whenever that is the most so far.

        Plain training peaks at least that high, so the budget's fraction of them is a safe limit meanwhile.
        """
        ledger, share = self._runtime.ledger, self._options.budget.share or 0
        if is_driven and self.decision is None:
            self._device.trim(thorough=True)
            self.before_plan()
        if is_driven:
            self._phase = _Phase.PLANNING
        if self.decision is not None or not self._is_lean or self.is_by_shapes:
            return lambda nbytes: None
        usable = _UNPLANNED_ON_GPU if self._device.asynchronous else 1
        if self.share_bytes < math.inf:
            ledger.limit = usable * self.share_bytes - STRAYS
        elif not is_dry_run and ledger.limit == _LEAN:
            ledger.limit = 0

        def grow(nbytes: int) -> None:
            if not self.is_by_shapes:
                ledger.limit = max(ledger.limit, usable * share * nbytes - STRAYS)

        return grow

    def go_without_plan(self) -> None:
        """Hold work that has not been traced to the budget, by eviction on demand alone."""
        if self._phase is _Phase.PLANNING:
            self.measure_floor()
            if self.is_passed():
                raise self.refusal(": the model cannot be loaded in it", _LEAN + FIRST_CALLS, of_batch=False)
            self._phase = _Phase.TRAINING

    def measure_floor(self) -> None:
        if self._for_other_gpu:
            self.process.floor = _GPU_CONTEXT + _GPU_UNSEEN_FLOOR
            return
        with self._runtime.interceptor.paused():
            self._device.trim()
            storages = self._runtime.storages
            # A tensor made by shapes has a size and no memory, and what was only fetched ahead may have none yet.
            tensors = sum(
                v.nbytes - (storages.yet_to_take(v) if v.pending else 0)
                for v in storages.values()
                if v.resident and (v.queue is not None or not self.is_by_shapes)
            )
            self.process.floor = max(self._device.used_bytes() - tensors, 0) + self.is_by_shapes * _UNSEEN_FLOOR
            self.process.floor += self._device.asynchronous * _GPU_UNSEEN_FLOOR
            self.process.floor += self._runtime.compiled.reserved_bytes

    def count_exit(self) -> None:
        """Have the budget hold the process's exit too. It is sized only once, so that it ends no run that has begun."""
        if self.exit_bytes and not (self._exit_peak or self._device.asynchronous):
            self.measure_floor()
            self._exit_peak = self.process.floor - library_bytes() + self.exit_bytes

    def make_space(self, nbytes: int) -> None:
        """Free memory for the planner's own use. If too little can be evicted, planning refuses the budget."""
        if nbytes and not self.is_by_shapes:
            with self._runtime.interceptor.paused():
                self._device.trim()
                if (excess := self._device.used_bytes() + nbytes - self.process.ceiling) > 0:
                    self._runtime.ledger.evict(excess)
                    self._device.trim()

    def largest_operator(self, run: Callable[[], object]) -> int:
        """The most bytes that any one operator of ``run`` needs. The model must not be used again."""
        runtime, real_peak = self._runtime, self._runtime.ledger.peak_bytes
        runtime.kernels.replace_by(shapes := ShapeOnly(runtime.ledger, self._for_other_gpu, self._device.asynchronous))
        runtime.is_bypassed, runtime.ledger.limit, self._phase = False, _LEAN, _Phase.ENDING
        self._device.confine(0, math.inf)
        with suppress(Exception):  # A model may check values, which are all zero now.
            run()
        runtime.ledger.peak_bytes = real_peak
        return shapes.most_bytes + FIRST_CALLS

    def costs_for(self, problem: Problem) -> Costs:
        """The problem's costs with the slow tiers' figures, which depend on what the budget leaves of the RAM."""
        floor = self.process.floor
        return self.tiers.costs_for(problem, floor, min(self.process.size, floor + self.share_bytes))

    # Under a plan

    def follow(self, decision: Decision, unloaded: int = 0) -> None:
        """``unloaded`` is what the floor will grow by in the first step, as kernels that a dry run has called load."""
        if not self.is_by_shapes:
            self.tiers.check_disk(decision)
        self.decision, self._phase = decision, _Phase.TRAINING
        self._runtime.ledger.follow(decision.plan)
        self._runtime.ledger.replay_allowance = decision.replay_allowance
        expected = self._expected_peak(decision.outcome.peak_with_workspace)
        self.predicted_peak = max(expected, self.peak())
        self._comfort = max(self.process.comfort(expected), self.predicted_peak)
        if decision.plan.is_empty and self._is_ample(decision.outcome.peak_with_workspace):
            self._comfort = self.process.ceiling
        else:
            self._device.reduce_fragmentation()
        self._confine(unloaded)

    def resume(self) -> None:
        """Go back to the plan that was followed, after a trace or a refusal that has changed the limits."""
        if self.decision and self._phase is not _Phase.TRAINING:
            self.follow(self.decision)

    def covers(self, decision: Decision, growth: float) -> bool:
        """Whether a pass with ``growth`` times the activations needs no new plan: only where everything still fits."""
        return growth <= 1 or (decision.plan.is_empty and self._is_ample(decision.outcome.peak_with_workspace * growth))

    def may_bypass(self) -> bool:
        """Whether the next step can run with no operator seen.

        Nothing then stops a step that takes far more than the earlier ones, so a size on the CPU never allows it.
        """
        assert self.decision
        if self._options.budget.size is not None and not self._device.asynchronous:
            return False
        peak = max(self.decision.outcome.peak_with_workspace, self._runtime.ledger.peak_bytes)
        used = self._device.used_bytes()
        if not self._device.asynchronous and used > self.process.floor + 2 * peak + 128 * MIB:
            self._device.trim()
            used = self._device.used_bytes()
        return self._is_ample(peak) and used + peak // 2 < self.process.ceiling

    def after_pass(self) -> None:
        ledger = self._runtime.ledger
        self._is_thrashing |= ledger.replay_seconds > ledger.replay_allowance

    def check(self) -> None:
        if self.decision is None:
            return
        if self._needs_confining:
            self._confine()
        tensors = self._runtime.ledger.peak_bytes
        if self._is_thrashing and self._options.budget.share is None:  # A share never ends a run that has begun.
            ratio = self._options.strategy.max_recompute
            ample = max(self.decision.problem.ordinary.peak_with_workspace, 1.5 * tensors)
            raise self.refusal(
                f": recomputing took over {ratio:g} times a pass's own time (strategy.max_recompute)", ample
            )
        if self.is_passed():
            raise self.refusal(": a step needed more memory than the traced ones", tensors)

    @contextmanager
    def without_refusal(self) -> Iterator[None]:
        before, self._must_finish = self._must_finish, True
        try:
            yield
        finally:
            self._must_finish = before

    def clear_space(self, nbytes: int) -> None:
        """Evict tensors to free so many bytes for other work, as the job ends."""
        self._phase = _Phase.ENDING
        with self._runtime.interceptor.paused():
            self._device.trim(thorough=True)
            self._runtime.ledger.make_room(0, nbytes)

    def refusal(self, cause: str, tensors: float, at_least: int = 0, of_batch: bool = True) -> BudgetTooSmall:
        """A refusal that names a budget for so many bytes of tensors, which shrink with the batch if ``of_batch``."""
        planned = self.decision.minimum_bytes if self.decision else 0
        minimum = max(self.process.budget_for(tensors, self.peak()), planned, at_least)
        return refusal(self._options.budget, self.process, cause, minimum, activations=tensors * of_batch)

    def _expected_peak(self, tensors: int) -> int:
        assert self.decision
        return self.process.expected_peak(tensors, self.decision.staying_bytes, self.decision.stranded_bytes)

    def _confine(self, unloaded: int = 0) -> None:
        self._needs_confining, ceiling = unloaded > 0, self.process.ceiling
        if self._device.asynchronous:
            ceiling -= unloaded
        elif unloaded:  # Freed memory must not be kept up to the ceiling, with a kernel's first call on top.
            return self._device.confine(min(self._comfort, ceiling - FIRST_CALLS), ceiling)
        self._device.confine(self._comfort, ceiling)

    def _is_ample(self, tensor_peak: float) -> bool:
        return self._options.budget.share is None and self.process.is_ample(tensor_peak)

    # When an operator does not fit, and nothing more can leave

    def _on_exhausted(self, nbytes: int) -> None:
        if self._phase is _Phase.PLANNING:
            self._go_by_shapes(nbytes)
        elif self._phase is _Phase.TRAINING:
            self._refuse_operator(nbytes)

    def _go_by_shapes(self, nbytes: int) -> None:
        if self._device.asynchronous:
            self._device.confine(math.inf, math.inf)  # On a GPU even untouched memory counts, so no tensor can be fake.
            self._runtime.ledger.limit = _LEAN
        elif self._for_other_gpu or self._device.used_bytes() + nbytes > self._ceiling:
            self._is_over = not self._for_other_gpu
            if self._runtime.kernels.are_real:
                self._runtime.kernels.replace_by(ShapeOnly(self._runtime.ledger, as_on_gpu=self._for_other_gpu))
            self._runtime.ledger.limit = _LEAN
            self._device.confine(0, math.inf)

    def _refuse_operator(self, nbytes: int) -> None:
        """Once a step has updated a weight it has to finish, and ``check`` stops the run after it."""
        must_finish = self._must_finish or self.has_updated()
        if must_finish and self._device.asynchronous:
            self._needs_confining = True
            self._device.confine(math.inf, math.inf)  # Or the allocator's cap would end the update halfway.
        elif self._device.used_bytes() + nbytes > self.process.ceiling and not must_finish:
            self._phase = _Phase.ENDING
            tensors = self._runtime.ledger.resident_bytes + nbytes
            raise self.refusal(": one operator needs more than the traced ones", tensors)
