"""Put one model and its optimizer under a strategy and a budget: build, profile, plan, then run the steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..compat.versions import warn_if_untested
from ..memory.device import Device
from ..memory.select import select_device
from ..planning.baseline import ordinary_peak
from ..planning.operator_log import write_log
from ..planning.step import StepShape, early_parameters
from ..planning.timeline import live_bytes
from ..profiling.hardware import machine_costs
from ..profiling.profiler import Forward, Profiler, initialize_lazy_modules
from ..profiling.units import find_regions, find_units
from ..profiling.unsplit import recorder_for
from ..profiling.update_size import elementwise_bytes, update_bytes
from ..residency.trace import Trace
from ..runtime.depth import DepthGuard
from ..runtime.gradients import Gradients
from ..runtime.reducer import Reducer
from ..runtime.runtime import Runtime
from ..runtime.updates import check_needs_no_closure
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies.offload import check_slices
from ..strategies.problem import Problem
from . import plan_report
from .decision import Decision
from .enforcer import BudgetEnforcer
from .plan_report import Usage
from .splitting import Splitting, plain_traces

__all__ = ["COUNTED_STEPS", "Controller", "StepShape", "Timings", "Usage"]

COUNTED_STEPS = 3  # those that are profiled, and that a share is a share of
_DRAWING_BYTES = 96 * 2**20


@dataclass
class Timings:
    """Seconds since the last reset."""

    base_compute: float = 0.0
    remat_compute: float = 0.0
    search: float = 0.0
    cost: float = 0.0


class Controller:
    def __init__(
        self,
        options: MemoryOptions,
        *,
        measure: bool = False,
        plan_only: bool = False,
        in_own_process: bool = True,
        device: Device | None = None,
    ) -> None:
        """``measure`` counts tensors and times operators in every step. ``plan_only`` promises that none will run.

        Unless ``in_own_process``, the peak that the process reached before now is not held against the budget.
        """
        warn_if_untested()
        self._options, self._measure = options, measure
        is_shape_only = plan_only and options.hardware.is_other_gpu
        self._device = device or select_device("cpu" if is_shape_only else options.device)
        self.device = self._device.torch_device
        if not in_own_process:  # Or the first allocation would add to what was only left over, and set a new peak.
            self._device.trim(thorough=True)
        self.costs = machine_costs(self._device, options)
        self.runtime = Runtime(self._device, self._device.open_tier(options))
        self.runtime.ledger.may_recompute = options.strategy.name in ("auto", "checkpoint", "dtr")
        self.enforcer = BudgetEnforcer(self.runtime, options, is_shape_only, in_own_process)
        self.splitting = Splitting(self.runtime, self.enforcer, options)
        self.reducer: Reducer | None = None  # set before the first plan
        self._gradients: Gradients | None = None
        self._decision: Decision | None = None
        self._traces: list[Trace] = []
        self._minimum: int | None = None
        self._steps = 0
        self._is_mid_step = False

    def build(self, factory: Callable[[], nn.Module]) -> nn.Module:
        """Call the factory within the budget, and put the model on the device."""
        with self.runtime.building():
            model = factory().to(self.device)
        self._adopt(model)
        return model

    @property
    def is_shape_only(self) -> bool:
        """Whether large operators are run by their shapes alone, so that their results and times mean nothing."""
        return self.enforcer.is_shape_only

    @property
    def has_updated(self) -> bool:
        """Whether the step under way, or one that an error ended, has begun to change weights or optimizer state."""
        return bool(self._gradients and self._gradients.has_updated)

    @property
    def is_stale(self) -> bool:
        """Whether other parameters are trained than were planned for."""
        return bool(self._gradients and self._gradients.is_stale)

    def initialize(self, model: nn.Module, forward: Forward) -> None:
        """Give a model's lazy modules, if it has any, their weights."""
        initialize_lazy_modules(self.runtime, model, forward)

    def attach(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, shape: StepShape, whole_peak: int | None = None
    ) -> None:
        """Take charge of a model and its optimizer. SGD and Adam get sparse gradients as dense ones.

        If the model is a part of a larger one, ``whole_peak`` is what a share is a share of.
        """
        check_needs_no_closure(optimizer)
        self._whole_peak = whole_peak
        self._model, self._optimizer, self._shape = model, optimizer, shape
        if self._options.strategy.name == "offload":
            check_slices(self._options.strategy.slices, len(find_units(model)))

    def plan(self, forwards: Sequence[Forward], sizes: Sequence[int] | None = None, name: str = "model") -> None:
        """Profile passes, undo them, and plan for the largest; or raise BudgetTooSmall.

        Each forward returns the loss, and ``sizes`` ranks their inputs. Call first with the passes of the first three
        steps, and again between steps with those of a batch that is larger than any before.
        """
        runtime, strategy = self.runtime, self._options.strategy
        if self._gradients and self._gradients.is_stale:
            self._gradients.close()
            self._gradients, self._traces = None, []
        if self._gradients is None:
            self.initialize(self._model, forwards[0])
            if self.reducer:
                self.reducer.divide()
            self._gradients = Gradients(runtime.interceptor, self._model, self._optimizer, strategy.step_on_host)
            self._gradients.reducer = self.reducer
        self._set_idle(False)
        self._adopt(self._model, self._gradients.weights)
        units = find_regions(self._model) if strategy.name == "region" else find_units(self._model)
        profiler = Profiler(
            runtime, self._model, units, self._gradients, self.costs, self._options.hardware.is_other_gpu
        )
        self._depth = DepthGuard([module for unit in units for module in unit.modules], runtime.wake)

        def profile(forwards: Sequence[Forward]) -> list[Trace]:
            profiler.recorder_type = recorder_for(runtime)
            with self.enforcer.profiling():
                return profiler.profile(forwards, sizes, self._shape.passes, self._steps * self._shape.passes)

        try:
            decision = self.splitting.plan(forwards, profile, partial(self._pose, name))
        except BudgetTooSmall as refusal:
            self._minimum = refusal.minimum_bytes
            raise
        self._install(decision)

    def backward(self, forward: Forward, *, last: bool) -> Tensor:
        """One forward and backward pass. Gradients add up in ``.grad``, which the caller may change between passes.

        In a step's ``last`` pass weights may be updated at once, so the learning rates must be set before it.
        """
        assert self._decision and self._gradients, "plan comes first"
        self._resume_if_woken()
        if not (self._is_mid_step or self.runtime.is_idle):
            self.runtime.arrange(self._gradients)
        self._is_mid_step = not last
        with self._counting_depth():
            loss = self.runtime.run_pass(forward, self._gradients, last)
        self.enforcer.after_pass()
        return loss

    def step(self, *, skip: bool = False) -> None:
        """Update whatever still has a gradient, unless told to skip, and clear the gradients."""
        assert self._decision and self._gradients, "plan comes first"
        self._resume_if_woken()
        with self.runtime.on(), self.without_refusal():  # Half an update could not be saved or taken back.
            self._gradients.step(skip)
        self._steps += 1
        self._is_mid_step = False
        may_idle = self._steps >= COUNTED_STEPS and self._has_nothing_to_do() and self.enforcer.may_look_away()
        if may_idle and not self.runtime.is_idle:
            self.runtime.arrange(self._gradients, reclaim=True)
            may_idle = self.runtime.is_all_resident()
        self._set_idle(may_idle)

    def check(self) -> None:
        """Between steps: raise BudgetTooSmall if the run cannot go on. Its state is whole, and can be saved."""
        self.enforcer.check()

    def managed(self) -> AbstractContextManager[None]:
        """Weights, gradients and optimizer state may be absent, so touch them only in here, one tensor at a time.

        ``numpy()`` keeps a tensor on the device for good: call it on a copy of a piece.
        """
        self._resume_if_woken()
        return self.runtime.on()

    @contextmanager
    def unplanned(self) -> Iterator[None]:
        """Like ``managed``, for work of any size, such as validation. It may come before ``plan``, or without one."""
        if self._decision is None:
            self.enforcer.go_without_plan()
        with self.runtime.on(watching=True), self.splitting.unplanned():
            yield

    def covers(self, growth: float) -> bool:
        """Whether a pass with up to ``growth`` times the largest profiled one's activations needs no new plan."""
        return self.enforcer.covers(growth)

    def without_refusal(self) -> AbstractContextManager[None]:
        """For an exchange that other processes wait on. If it passes the budget, ``check`` stops the run later."""
        return self.enforcer.without_refusal()

    def minimum_for(self, run: Callable[[], None]) -> int:
        """A budget in which ``run``'s operators fit, or 0 if that is unknown. The model must not be used again."""
        return self.enforcer.minimum_for(run)

    def describe(self) -> str:
        assert self._decision, "plan comes first"
        return plan_report.describe(self._decision, self.usage())

    def write_plan(self, folder: Path, *, picture: bool = False) -> None:
        assert self._decision, "plan comes first"
        plan_report.write_json(self._decision, self.usage(), folder / "plan.json")
        if self._options.strategy.save_log:
            write_log(self._decision.problem.one_pass, folder / "operators.jsonl")
        if picture:
            self.enforcer.clear_space(_DRAWING_BYTES)
            plan_report.draw(self._decision, self.usage(), folder / "plan.png")

    def usage(self) -> Usage:
        enforcer, decision = self.enforcer, self._decision
        usage = Usage(
            enforcer.budget_bytes, self._minimum, enforcer.process_budget.floor or None, self._device.peak_bytes()
        )
        if decision:
            usage.predicted_peak_bytes = enforcer.predicted_peak
            usage.predicted_step_seconds = decision.step_seconds
            usage.tensor_peak_bytes = self.runtime.ledger.peak_bytes if self._steps or self._measure else None
        return usage

    def memory_now(self) -> int:
        return self._device.used_bytes()

    def tensor_bytes(self) -> int:
        """Bytes of the job's tensors that are on the device now."""
        with self.runtime.interceptor.paused():
            return self.runtime.ledger.resident_bytes

    def reset_measures(self) -> None:
        runtime, ledger = self.runtime, self.runtime.ledger
        ledger.peak_bytes = self.tensor_bytes()
        runtime.kernels.seconds = runtime.storages.replay_seconds = ledger.search_seconds = 0.0
        if ledger.candidates:
            ledger.candidates.scoring_seconds = 0.0

    def timings(self) -> Timings:
        runtime, ledger = self.runtime, self.runtime.ledger
        scoring = ledger.candidates.scoring_seconds if ledger.candidates else 0.0
        return Timings(runtime.kernels.seconds, runtime.storages.replay_seconds, ledger.search_seconds, scoring)

    def timed(self, call: Callable[[], float]) -> tuple[float, float]:
        """A call's result, and the seconds that the device spent on it."""
        return self._device.timed(call)

    def synchronize(self) -> None:
        self._device.synchronize()

    def close(self, *, keep_tensors: bool = False) -> None:
        """Remove the hooks and give up the spill file. Without ``keep_tensors`` the model must not be used again."""
        if self._gradients:
            self._gradients.close()
        self.runtime.close(keep_tensors)

    def _adopt(self, model: nn.Module, more: Sequence[Tensor] = ()) -> None:
        tensors = [t for t in (*model.parameters(), *model.buffers(), *more) if not nn.parameter.is_lazy(t)]
        self.runtime.adopt(list(dict.fromkeys(tensors)), may_copy=not self.enforcer.is_shape_only)

    def _pose(self, name: str, traces: list[Trace]) -> Problem:
        """The problem of the largest pass so far. It also settles what a share comes to."""
        assert self._gradients
        strategy, share, gradients = self._options.strategy, self._options.budget.share, self._gradients
        plain = plain_traces(traces)
        if self.reducer:
            traces, plain = (self.reducer.adapt(each, self.runtime, gradients) for each in (traces, plain))
        if share is not None and self._steps < COUNTED_STEPS:
            earlier = self.enforcer.share_bytes if self._decision else 0
            self.enforcer.share_bytes = max(earlier, share * (self._whole_peak or ordinary_peak(plain, self._shape)))
        may_be_early = strategy.step_in_backward and gradients.is_streamable and not self._shape.whole_gradients
        early = early_parameters(traces + self._traces) if may_be_early and self._shape.updates else set()
        alike = [trace for trace in traces + self._traces if bool(trace.whole) == bool(traces[0].whole)]
        largest = max(alike, key=lambda trace: live_bytes(trace, workspace=True).max())
        shape = replace(self._shape, update_bytes=self._update_bytes())
        return Problem(largest, shape, early & gradients.may_update_early, self.costs, strategy, name)

    def _install(self, decision: Decision) -> None:
        assert self._gradients
        runtime, enforcer, problem = self.runtime, self.enforcer, decision.problem
        self._traces = [problem.one_pass]
        runtime.ledger.forced_bytes = 0
        is_first, self._decision, self._minimum = self._decision is None, decision, decision.minimum_bytes
        enforcer.follow(decision, self._gradients)
        if not enforcer.is_shape_only:
            runtime.install(decision.plan, problem.trace_of(decision.plan), self._gradients)
        runtime.kernels.time_all(self._measure)
        runtime.storages.times_replays = self._measure
        if is_first:
            self.reset_measures()

    def _update_bytes(self) -> int:
        assert self._gradients
        if self._gradients.is_streamable or not self._shape.updates:
            return 0
        is_tight = not self.enforcer.process_budget.is_ample(4 * elementwise_bytes(self._gradients.weights))
        with self.runtime.interceptor.paused():
            return update_bytes(self._optimizer, may_try_any=is_tight)

    def _has_nothing_to_do(self) -> bool:
        assert self._decision
        return self._decision.plan.is_empty and not (self._measure or self._decision.plan.step_in_backward)

    def _counting_depth(self) -> AbstractContextManager[None]:
        if not self._has_nothing_to_do():
            return nullcontext()
        return self._depth.counting(is_watched=not self.runtime.is_idle)

    def _resume_if_woken(self) -> None:
        """If tensors left the device while the runtime was awake, it stays so until a step has brought them back."""
        runtime = self.runtime
        if runtime.has_woken:
            runtime.has_woken = False
            if runtime.is_idle and not runtime.is_all_resident():
                self._set_idle(False)

    def _set_idle(self, is_idle: bool) -> None:
        assert self._gradients
        self.runtime.is_idle, self._gradients.is_managed = is_idle, not is_idle
