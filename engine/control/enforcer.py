"""Hold the process to its budget through a job's phases: building, profiling, and the steps under a plan."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from ..profiling.shape_only import ShapeOnly
from ..runtime.gradients import Gradients
from ..runtime.runtime import Runtime
from ..spec.budget import MIB, format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from .decision import Decision
from .process_budget import ProcessBudget

# Tensors kept beyond an operator's own while building and profiling, where the peak to come is not known yet.
_LEAN_SET_UP = 32 * MIB
# A kernel's first call takes more than its later ones.
_FIRST_CALLS = 32 * MIB
# The floor that a shape-only pass does not show, since it runs no large kernel.
_UNSEEN_FLOOR = 64 * MIB
# On a GPU, kernels and libraries load into the context at their first calls, beside what the allocator holds by then.
_GPU_FIRST_CALLS = 1024 * MIB
# What a GPU's floor does not show after profiling: the optimizer's kernels, and the allocator's partly used pages.
_GPU_UNSEEN_FLOOR = 96 * MIB
# Of a GPU that is only described: its size unless the budget says, and a usual context with its libraries.
_ANY_GPU, _GPU_CONTEXT = 2**40, 700 * MIB
_OWN_PEAK = ("offload", "checkpoint", "gpipe")


class _Phase(Enum):
    """It says what follows when an operator does not fit, and nothing more can leave."""

    SETTING_UP = auto()  # go on by shapes alone, to find the minimum
    TRAINING = auto()  # refuse
    ENDING = auto()  # let it run: the last checkpoint and the report are being written


class BudgetEnforcer:
    def __init__(self, runtime: Runtime, options: MemoryOptions, shape_only: bool, owns_process: bool) -> None:
        """``shape_only`` runs the model by its shapes from the start, to plan for another machine."""
        self._runtime, self._options, self._device = runtime, options, runtime.device
        self._earlier_peak = 0 if owns_process else self._device.peak_bytes()
        sharers = 1 if self._device.asynchronous else options.local_processes  # Each has a GPU to itself.
        self._free = self._device.used_bytes() + self._device.free_bytes() // sharers
        self.process_budget = ProcessBudget(options.budget.size or (_ANY_GPU if shape_only else self._free))
        self.process_budget.is_gpu_share = bool(options.budget.share) and (shape_only or self._device.asynchronous)
        self.share_bytes = self._comfort = math.inf
        self.predicted_peak: int | None = None
        self._decision: Decision | None = None
        self._gradients: Gradients | None = None
        self._is_thrashing = self._is_over = self._must_finish = self._is_unconfined = False
        self._is_other_machine = shape_only
        self._phase = _Phase.SETTING_UP
        runtime.storages.on_exhausted = self._on_exhausted
        self.set_up()
        if shape_only:
            self._go_shape_only(0)

    @property
    def is_shape_only(self) -> bool:
        return not self._runtime.kernels.are_real

    @property
    def budget_bytes(self) -> int | None:
        """A share has a figure for the whole process once the model is profiled."""
        if self._options.budget.share is None:
            return None if self.process_budget.size == _ANY_GPU else self.process_budget.size
        if self.share_bytes == math.inf:
            return None
        if self._decision is None:
            return int(self.process_budget.floor + self.share_bytes)
        outcome = self._decision.outcome
        tensors = int(self.share_bytes) + outcome.peak_with_workspace - outcome.peak
        comfort = self.process_budget.comfort(self._expected_peak(tensors))
        return self.process_budget.budget_for(comfort - self.process_budget.floor, self.predicted_peak or 0)

    def reached(self) -> int:
        """The peak so far, or more than the budget if an operator was found not to fit in it."""
        return max(self._peak(), self.process_budget.size + 1 if self._is_over else 0)

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Around the trial passes, after which it measures the floor."""
        if self._decision is None:
            self._device.trim(thorough=True)
            self.set_up()
        self._phase = _Phase.SETTING_UP
        yield
        self.measure_floor()
        if self._decision is not None:  # A refusal is followed by a checkpoint, which must be real.
            self._runtime.kernels.replace_by(None)

    def go_without_plan(self) -> None:
        """Hold work that has not been profiled to the budget, by eviction on demand alone."""
        if self._phase is _Phase.SETTING_UP:
            self.measure_floor()
            if self.reached() > self.process_budget.size:
                self._refuse("the model cannot be loaded in it", _LEAN_SET_UP + _FIRST_CALLS)
            self._phase = _Phase.TRAINING

    def covers(self, growth: float) -> bool:
        """Only where everything still fits: a plan that moves tensors is made for their sizes."""
        assert self._decision
        grown = int(self._decision.outcome.peak_with_workspace * growth)
        return growth <= 1 or (self._decision.plan.is_empty and self._is_ample(grown))

    def follow(self, decision: Decision, gradients: Gradients | None) -> None:
        self._decision, self._gradients = decision, gradients
        self._runtime.ledger.replay_allowance = decision.replay_allowance
        expected = self._expected_peak(decision.outcome.peak_with_workspace)
        self.predicted_peak = max(expected, self._peak())
        self._comfort = max(self.process_budget.comfort(expected), self.predicted_peak)
        if decision.plan.is_empty and self._is_ample(decision.outcome.peak_with_workspace):
            self._comfort = self.process_budget.ceiling
        else:
            self._device.reduce_fragmentation()
        self._confine()
        self._phase = _Phase.TRAINING

    def may_look_away(self) -> bool:
        """Whether the next step can run with no watch on its operators."""
        assert self._decision
        peak = max(self._decision.outcome.peak_with_workspace, self._runtime.ledger.peak_bytes)
        used = self._device.used_bytes()
        if not self._device.asynchronous and used > self.process_budget.floor + 2 * peak + 128 * MIB:
            self._device.trim()
            used = self._device.used_bytes()
        return self._is_ample(peak) and used + peak // 2 < self.process_budget.ceiling

    def after_pass(self) -> None:
        ledger = self._runtime.ledger
        self._is_thrashing |= ledger.replay_seconds > ledger.replay_allowance

    def check(self) -> None:
        assert self._decision
        if self._is_unconfined:
            self._confine()
        tensors, peak = self._runtime.ledger.peak_bytes, self._peak()
        if self._is_thrashing:
            ratio = self._options.strategy.max_recompute
            ample = max(self._decision.problem.ordinary.peak_with_workspace, 1.5 * tensors)
            self._refuse(f"recomputing took over {ratio:g} times a pass's own time (strategy.max_recompute)", ample)
        if peak > self.process_budget.size or self._decision.plan.limit <= self.share_bytes < tensors:
            self._refuse("a step needed more memory than the profiled ones", tensors)

    @contextmanager
    def without_refusal(self) -> Iterator[None]:
        before, self._must_finish = self._must_finish, True
        try:
            yield
        finally:
            self._must_finish = before

    def minimum_for(self, run: Callable[[], None]) -> int:
        """Run by shapes alone, and find the operator that needs the most."""
        if self._device.asynchronous:
            return 0
        runtime, real_peak = self._runtime, self._runtime.ledger.peak_bytes
        runtime.kernels.replace_by(shapes := ShapeOnly(runtime.ledger))
        runtime.is_idle, runtime.ledger.limit = False, _LEAN_SET_UP
        self._device.confine(0, math.inf)
        with suppress(Exception):  # A model may check values, which are all zero now.
            run()
        runtime.ledger.peak_bytes = real_peak
        return self.process_budget.budget_for(shapes.most_bytes + _FIRST_CALLS)

    def clear_space(self, nbytes: int) -> None:
        """For something other than tensors."""
        self._phase = _Phase.ENDING
        with self._runtime.interceptor.paused():
            self._device.trim(thorough=True)
            self._runtime.ledger.make_room(0, nbytes)

    def make_space_to_plan(self, nbytes: int) -> None:
        """Profiling may have left the process at its ceiling. If too little can leave, the decision refuses."""
        if nbytes and not self.is_shape_only:
            with self._runtime.interceptor.paused():
                self._device.trim()
                if (excess := self._device.used_bytes() + nbytes - self.process_budget.ceiling) > 0:
                    self._runtime.ledger.evict(excess)
                    self._device.trim()

    def measure_floor(self) -> None:
        if self._is_other_machine:
            self.process_budget.floor = _GPU_CONTEXT + _GPU_UNSEEN_FLOOR
            return
        with self._runtime.interceptor.paused():
            self._device.trim()
            values = self._runtime.storages.values()
            # A shape-only tensor has a size and no memory, and what was only fetched ahead may have none yet.
            tensors = sum(
                v.nbytes
                for v in values
                if v.resident and not v.pending and (v.queue is not None or not self.is_shape_only)
            )
            self.process_budget.floor = max(self._device.used_bytes() - tensors, 0) + self.is_shape_only * _UNSEEN_FLOOR
            self.process_budget.floor += self._device.asynchronous * _GPU_UNSEEN_FLOOR

    def _expected_peak(self, tensors: int) -> int:
        assert self._decision
        return self.process_budget.expected_peak(tensors, self._decision.staying_bytes, self._decision.mapped_bytes)

    def _confine(self) -> None:
        self._is_unconfined = False
        self._device.confine(self._comfort, self.process_budget.ceiling)

    def _is_ample(self, tensor_peak: int) -> bool:
        return self._options.budget.share is None and self.process_budget.is_ample(tensor_peak)

    def _peak(self) -> int:
        if self._is_other_machine:
            return 0
        peak = self._device.peak_bytes()
        return peak if peak > self._earlier_peak else self._device.used_bytes()

    def set_up(self) -> None:
        """The limits for work whose peak is not known yet."""
        reached, process_budget = self._peak(), self.process_budget
        # A budget that is passed already is refused, but only the profile can tell what would work.
        is_passed = reached > process_budget.size
        self._limit = ProcessBudget(self._free if is_passed else min(process_budget.size, self._free)).ceiling
        is_lean = is_passed or self._options.budget.share is not None or self._options.strategy.name in _OWN_PEAK
        if not self.is_shape_only:
            room = self._limit - reached - _GPU_FIRST_CALLS if self._device.asynchronous else math.inf
            self._runtime.ledger.limit = _LEAN_SET_UP if is_lean else max(room, _LEAN_SET_UP)
            self._device.confine(reached if is_lean else math.inf, self._limit - _FIRST_CALLS)

    def _on_exhausted(self, nbytes: int) -> None:
        if self._phase is _Phase.SETTING_UP:
            self._go_shape_only(nbytes)
        elif self._phase is _Phase.TRAINING:
            self._refuse_operator(nbytes)

    def _go_shape_only(self, nbytes: int) -> None:
        """An operator does not fit beside the floor. The rest runs by shapes alone, to find the minimum."""
        if self._device.asynchronous:
            self._device.confine(math.inf, math.inf)  # A GPU has no memory that is free until it is written.
            self._runtime.ledger.limit = _LEAN_SET_UP
        elif self._is_other_machine or self._device.used_bytes() + nbytes > self._limit:
            self._is_over = not self._is_other_machine
            if self._runtime.kernels.are_real:
                self._runtime.kernels.replace_by(ShapeOnly(self._runtime.ledger, as_on_gpu=self._is_other_machine))
            self._runtime.ledger.limit = _LEAN_SET_UP
            self._device.confine(0, math.inf)

    def _refuse_operator(self, nbytes: int) -> None:
        """Once a step has updated a weight it has to finish, and ``check`` stops the run after it."""
        must_finish = self._must_finish or (self._gradients and self._gradients.has_updated)
        if must_finish and self._device.asynchronous:
            self._is_unconfined = True
            self._device.confine(math.inf, math.inf)  # Or the allocator's cap would end the update halfway.
        elif self._device.used_bytes() + nbytes > self.process_budget.ceiling and not must_finish:
            self._phase = _Phase.ENDING
            self._refuse("one operator needs more than the profiled ones", self._runtime.ledger.resident_bytes + nbytes)

    def _refuse(self, cause: str, tensors: float) -> None:
        planned = self._decision.minimum_bytes if self._decision else 0
        minimum = max(self.process_budget.budget_for(tensors, self._peak()), planned)
        raise BudgetTooSmall(
            f"budget={self._options.budget} is too small: {cause}. "
            f"Rerun with budget={format_bytes(minimum, round_up=True)}, or lower batch_size.",
            minimum,
        )
