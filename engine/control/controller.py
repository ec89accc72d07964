"""Hold one model's training to its budget, a pass at a time.

A pass is a forward and its backward. The first of each kind is traced, and the later ones follow the plan that is made
from that trace. Two sources tell of passes. The loop and ``fitted.step`` hand over the forward and call ``backward``
and ``step``. A script that keeps its own backward is listened to, and its listener calls those of ``script``.

Invariant: no pass runs twice in this process, and no weight is updated before a trace has shown that the budget holds.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.versions import warn_if_untested
from ..memory.device import Device
from ..memory.select import select_device
from ..planning.step import StepShape
from ..profiling.gpu_operators import GpuOperators
from ..profiling.hardware import machine_costs
from ..profiling.shape_only import without_values
from ..profiling.units import find_units
from ..residency.trace import Trace
from ..runtime.gradients import Gradients
from ..runtime.randomness import generator_state, restore_generators
from ..runtime.reducer import Reducer
from ..runtime.runtime import Runtime
from ..runtime.updates import check_needs_no_closure
from ..spec.errors import BudgetTooSmall, ConfigError
from ..spec.options import MemoryOptions
from ..strategies.offload import check_slices
from .buffers import SavedBuffers
from .dry_run import DryRun, Findings, Forward, Work, in_fork
from .kinds import Drive, PassKind, Recording
from .limits import Limits
from .overrun import Overrun, Way
from .passes import Passes
from .plans import COUNTED_STEPS, Plans
from .report import Report
from .script_passes import ScriptPasses
from .tensors import TensorRegistry


class Controller:
    # Set once there is a model.
    tensors: TensorRegistry
    plans: Plans
    passes: Passes
    overrun: Overrun
    script: ScriptPasses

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
        self.options, self._plan_only = options, plan_only
        self._for_other_gpu = plan_only and options.hardware.is_other_gpu
        device = device or select_device("cpu" if self._for_other_gpu else options.device)
        self.device = device.torch_device
        if not in_own_process:  # Or the first allocation would add to what was only left over, and set a new peak.
            device.trim(thorough=True)
        self.costs = machine_costs(device, options)
        self.runtime = Runtime(device, device.open_tier(options))
        self.runtime.ledger.may_recompute = options.strategy.name in ("auto", "checkpoint", "dtr")
        self.limits = Limits(self.runtime, options, self._for_other_gpu, in_own_process)
        if plan_only:
            self.limits.tiers.discard_overflow()
        self.report = Report(self.runtime, self.limits, options, times_all=measure)
        self.reducer: Reducer | None = None  # set before the first pass
        self.findings: Findings | None = None  # of the last dry run, which may be handed in before the first ``plan``
        self._gradients: Gradients | None = None
        self._has_dry_run = False

    # The model

    def build(self, factory: Callable[[], nn.Module], moves: bool = True) -> nn.Module:
        """Call the factory within the budget, and put the model on the device."""
        with self.runtime.building(), without_values() if self._for_other_gpu else nullcontext():
            model = factory()
            # A model's own ``to`` may return nothing, or refuse as a quantized one's does.
            if moves and any(tensor.device != self.device for tensor in (*model.parameters(), *model.buffers())):
                model.to(self.device)
        if self.options.strategy.name == "offload":
            check_slices(self.options.strategy.slices, len(find_units(model)))
        self.register(model)
        return model

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        shape: StepShape,
        name: str = "model",
        whole_peak: int | None = None,
    ) -> None:
        """Take over the optimizer's steps. SGD and Adam get sparse gradients as dense ones.

        If the model is a part of the one that was built, ``whole_peak`` is what a share is a share of.
        """
        check_needs_no_closure(optimizer)
        if model is not self.tensors.model:
            self.register(model)
        self.tensors.add(optimizer)
        self._optimizer = optimizer
        self._drive = partial(Drive, optimizer=optimizer, shape=shape, name=name, whole_peak=whole_peak)
        self.limits.has_updated = lambda: self.has_updated

    def initialize(self, model: nn.Module, forward: Callable[[], object]) -> None:
        """Give a model's lazy modules, if it has any, their weights, as PyTorch asks before they are trained."""
        if _is_lazy(model):
            modes = {module: module.training for module in model.modules()}
            with self.runtime.on(), torch.no_grad():
                model.eval()
                forward()
            for module, training in modes.items():
                module.training = training

    def register(self, model: nn.Module | None) -> None:
        """With None, the models are those that a script is heard to run."""
        runtime = self.runtime
        self.tensors = TensorRegistry(runtime, model)
        self.plans = Plans(runtime, self.limits, self.tensors, self.options, self.costs)
        self.passes = Passes(runtime, self.limits, self.tensors, self.plans, self.report)
        self.overrun = Overrun(runtime, self.limits, self.tensors, self.options.budget)
        self.script = ScriptPasses(
            runtime, self.limits, self.tensors, self.plans, self.passes, self.report, self.options
        )
        with runtime.interceptor.paused():
            self.tensors.adopt()

    # Passes that the controller drives

    def plan(self, work: Work, leaves_no_mark: bool = False) -> Any:
        """Plan ahead for the largest of some passes, or raise BudgetTooSmall. Returns the work's notes, or None.

        Call first with the passes of the first three steps, and again between steps with those of a batch that is
        larger than any before. Where there can be no dry run, real passes are traced as they come instead.
        """
        drive = self._take_gradients()
        self._set_bypassed(False)
        findings, self.findings = None if self._has_dry_run else self.findings, None
        self._has_dry_run, dry_run = True, DryRun(self, work)
        is_here = self._plan_only or self.limits.is_by_shapes  # Such a model will not be trained.
        findings = dry_run.run() if is_here else findings or in_fork(self, dry_run.run)
        if findings is None and leaves_no_mark:
            findings, is_here = dry_run.run(), True
        self.findings = findings
        with self.runtime.interceptor.paused():
            if not (findings and self._take_findings(findings, is_here)):
                self.plans.traces_larger = True
                self.retrace(None)
            if drive.reducer and None not in self.plans.kinds:
                drive.reducer.adapt([], self.runtime, drive.gradients)
        return findings and findings.notes

    def retrace(self, key: Hashable) -> None:
        """The next pass with this key is larger than its plan allows for."""
        if key in self.plans.kinds:
            self.plans.kinds[key].needs_trace = True

    def covers(self, growth: float, key: Hashable = None) -> bool:
        """Whether a pass with up to ``growth`` times the largest traced one's activations needs no new plan."""
        kind = self.plans.kinds.get(key)
        return growth <= 1 or bool(kind and kind.decision and self.limits.covers(kind.decision, growth))

    def will_trace(self, key: Hashable = None) -> bool:
        return self.plans.expected(key, 0) is None

    def backward(self, forward: Forward, *, last: bool, key: Hashable = None, size: float = 0) -> Tensor:
        """One forward and backward pass. Gradients add up in ``.grad``, which the caller may change between passes.

        In a step's ``last`` pass weights may be updated at once, so the learning rates must be set before it.
        """
        if self._gradients is None and _is_lazy(self.tensors.model):
            # Its weights come with this pass, too late for it to be traced.
            self._check_lazy_pass(forward)
            with self.unplanned():
                loss = forward()
            return self._drive_pass(lambda: loss, self._take_gradients(), None, last)
        drive = self._take_gradients()
        self.tensors.note_step(self._optimizer)  # A step, or a resume, may have given it state.
        self._leave_bypass_if_evicted()
        if kind := self.plans.expected(key, size):
            return self._drive_pass(forward, drive, kind, last)
        self._set_bypassed(False)
        with self.runtime.interceptor.paused():
            recording = self.plans.recording(key, key, size, is_driven=True)
        with self._refusing_after(recording.kind):
            loss = self._drive_pass(forward, drive, recording, last)
            recording.kind.traces[0].number = max(2, self.plans.steps + 1) * drive.shape.passes - 1
            self.limits.measure_floor()
            with self.runtime.interceptor.paused(), self.plans.advising():
                if self.overrun.is_under_way or not self.plans.keep(recording.kind):
                    self.plans.check_feasible(recording.kind, self.overrun.is_under_way)
                    if self.limits.decision is None:
                        self.limits.go_without_plan()
                else:
                    self.plans.decide(recording.kind)
                    self.passes.follow(self.plans.kinds[key], after_trace=True)
        return loss

    def trace(self, recording: Recording, forward: Forward) -> Trace:
        """One pass of a dry run. Its gradients are dropped as they arrive."""
        assert self.plans.drive
        self._drive_pass(forward, self.plans.drive, recording, last=False, is_dry_run=True)
        return recording.kind.traces.pop()

    def step(self, *, skip: bool = False) -> None:
        """Update whatever still has a gradient, unless told to skip, and clear the gradients."""
        gradients = self._gradients
        assert gradients, "a pass comes first"
        self._leave_bypass_if_evicted()
        with self.runtime.on(), self.without_refusal():  # Half an update could not be saved or taken back.
            gradients.step(skip)
        self.plans.steps += 1
        self.report.note_step()
        self.passes.is_mid_step = False
        may_bypass = self.plans.steps >= COUNTED_STEPS and self._has_nothing_to_do() and self.limits.may_bypass()
        self._set_bypassed(may_bypass and (self.runtime.is_bypassed or self.runtime.bring_all_back()))

    @property
    def has_updated(self) -> bool:
        """Whether the step under way, or one that an error ended, has begun to change weights or optimizer state."""
        return bool(self._gradients and self._gradients.has_updated)

    def drop_gradients(self) -> None:
        """Give up the step under way, which has updated nothing."""
        self.passes.is_mid_step = False
        for weight in self.tensors.parameters:
            weight.grad = None

    def _check_lazy_pass(self, forward: Forward) -> None:
        """Raise BudgetTooSmall if a fork, in which the pass may run more than once, finds no plan."""

        def prepare() -> None:
            self.initialize(self.tensors.model, forward)
            self._take_gradients()

        findings = in_fork(self, DryRun(self, Work([forward], prepare=prepare)).run)
        if findings and findings.refusal:
            raise findings.refusal

    def _take_gradients(self) -> Drive:
        """Hook the parameters that are trained now. If those are others than before, every plan is void."""
        if self._gradients and self._gradients.is_stale:
            self._set_bypassed(False)
            self._gradients.close()
            self._gradients = None
            self.plans.kinds.clear()
        if self._gradients is None:
            if self.reducer:
                self.reducer.divide()
            on_host = self.options.strategy.step_on_host
            self._gradients = Gradients(self.runtime.interceptor, self.tensors.model, self._optimizer, on_host)
            self._gradients.reducer = self.reducer
            self._blocks = [module for unit in find_units(self.tensors.model) for module in unit.modules]
            self.plans.drive = self._drive(self._gradients, reducer=self.reducer)
        assert self.plans.drive
        return self.plans.drive

    def _drive_pass(
        self, forward: Forward, drive: Drive, way: PassKind | Recording | None, last: bool, is_dry_run: bool = False
    ) -> Tensor:
        runtime, passes, gradients, is_whole = self.runtime, self.passes, drive.gradients, False
        decision = way.decision if isinstance(way, PassKind) else None
        may_be_bypassed = isinstance(way, PassKind) and way.moves_nothing
        early = decision.plan.early if last and decision else ()
        with runtime.on(), gradients.collecting(early, is_dry_run), runtime.naming_unseen_reads():
            passes.start(way, last, is_dry_run)
            passes.is_mid_step = not (last or is_dry_run)
            try:
                as_on_gpu = GpuOperators(self.options.hardware.card) if self._for_other_gpu else nullcontext()
                with self._counting_calls() if may_be_bypassed else as_on_gpu:
                    loss = forward()
                if decision is None:
                    _check_loss(loss)
                passes.note_backward()
                gradients.backward(loss)
                is_whole = True
            finally:
                passes.finish(is_whole)
            return loss.detach()

    @contextmanager
    def _refusing_after(self, kind: PassKind) -> Iterator[None]:
        """Around a real pass that is traced. If an operator does not fit, it goes on by shapes to find the minimum."""
        overrun, is_real = self.overrun, self.runtime.device.asynchronous  # A GPU cannot run by shapes.
        with self.runtime.on():
            buffers, generators = SavedBuffers(self.tensors.model.named_buffers), generator_state(self.device)
        try:
            with nullcontext() if is_real else overrun.handling(lambda: Way.BY_SHAPES):
                try:
                    yield
                except Exception as error:
                    if isinstance(error, BudgetTooSmall) or not overrun.has_faked:
                        raise
                    raise overrun.refuse(before_backward=True) from None
        except BudgetTooSmall as refusal:
            self.report.minimum = refusal.minimum_bytes
            self.plans.take_back(kind)
            self.drop_gradients()
            restore_generators(generators, self.device)
            with self.runtime.on(), self.without_refusal():
                buffers.restore()
            raise
        finally:
            self.limits.resume()

    def _take_findings(self, findings: Findings, is_here: bool) -> bool:
        """Take over a dry run's results. False if they are of another model than this one."""
        limits, plans, kind, floor = self.limits, self.plans, findings.kind, findings.floor
        limits.dry_run_peak, limits.share_bytes = max(limits.dry_run_peak, findings.peak), findings.share_bytes
        if not is_here:
            limits.measure_floor()
            if self.runtime.device.asynchronous:  # This process may have more in its context, such as NCCL.
                floor = max(floor, limits.process.floor + findings.floor_growth)
        unloaded, limits.process.floor = max(floor - limits.process.floor, not is_here), floor
        # A GPU's dry run was made by one process, with no NCCL and no buckets, and on other batches than this one's.
        is_partial = self.reducer is not None and self.runtime.device.asynchronous and not is_here
        plans.traces_larger |= is_partial
        if refusal := findings.refusal:
            if is_partial and self.reducer:
                more = floor - findings.floor + self.reducer.reserved_bytes
                refusal = limits.refusal(" for several processes", 0, (refusal.minimum_bytes or 0) + more)
            self.report.minimum = refusal.minimum_bytes
            raise refusal
        self.tensors.adopt()
        assert kind and kind.decision and plans.drive
        if not is_here and kind.layout != self.tensors.layout:
            return False
        self.runtime.kernels.estimates.inherit(findings.measured)
        self.runtime.storages.has_met_other_layouts |= findings.has_met_other_layouts
        earlier, plans.chains = plans.kinds.get(None), findings.chains
        plans.keep(kind)
        if is_here or (
            not plans.drive.reducer and replace(kind.decision.problem.shape, update_bytes=0) == plans.drive.shape
        ):
            plans.accept(kind, kind.decision)
        else:
            kind.earlier = earlier
            plans.decide(kind)
        is_first = limits.decision is None
        self.passes.follow(kind, unloaded=unloaded)
        if not limits.is_by_shapes:
            plans.place(kind)
        if is_first:
            self.report.reset()
        return True

    # Bypassing driven passes

    def _has_nothing_to_do(self) -> bool:
        kinds = self.plans.kinds.values()
        return bool(kinds) and not self.report.times_all and all(kind.moves_nothing for kind in kinds)

    @contextmanager
    def _counting_calls(self) -> Iterator[None]:
        """Count calls to the model's blocks, to end a bypass if a pass runs far deeper than the traced one."""
        is_counting = True

        # Not a method: a model that deep-copies itself copies its hooks, and would copy the controller with them.
        def count(*_: object) -> None:
            if is_counting and self.passes.note_call():
                self.runtime.resume_watching()

        try:
            with ExitStack() as hooks:
                for block in () if self.runtime.compiled.has_run else self._blocks:  # Dynamo would trace a hook.
                    hooks.enter_context(block.register_forward_pre_hook(count))
                yield
        finally:
            is_counting = False

    def _leave_bypass_if_evicted(self) -> None:
        """If tensors left the device while a bypass was interrupted, watch until a step has brought them back."""
        runtime = self.runtime
        if runtime.has_resumed_watching:
            runtime.has_resumed_watching = False
            if runtime.is_bypassed and not runtime.is_all_resident():
                self._set_bypassed(False)

    def _set_bypassed(self, is_bypassed: bool) -> None:
        assert self._gradients
        self.runtime.is_bypassed, self._gradients.is_managed = is_bypassed, not is_bypassed

    # Work between passes

    def managed(self) -> AbstractContextManager[None]:
        """Weights, gradients and optimizer state may be absent, so touch them only in here, one tensor at a time.

        ``numpy()`` keeps a tensor on the device for good: call it on a copy of a piece.
        """
        self._leave_bypass_if_evicted()
        return self.runtime.on()

    @contextmanager
    def unplanned(self) -> Iterator[None]:
        """Like ``managed``, for work of any size, such as validation, which may need tiles where training does not."""
        if self.limits.decision is None:
            self.limits.go_without_plan()
        with self.runtime.on(watching=True), self.tiling():
            yield

    @contextmanager
    def tiling(self) -> Iterator[None]:
        """Run large row-wise chains in tiles within this. Call with the runtime on."""
        tiler = self.runtime.interceptor.tiler
        before = tiler.rule
        tiler.follow(before or self.plans.tiling())
        try:
            yield
        finally:
            tiler.let_go()
            tiler.follow(before)

    def check(self) -> None:
        """Between steps: raise BudgetTooSmall if the run cannot go on. Its state is whole, and can be saved."""
        self.limits.check()

    def without_refusal(self) -> AbstractContextManager[None]:
        """For an exchange that other processes wait on. If it passes the budget, ``check`` stops the run later."""
        return self.limits.without_refusal()

    def synchronize(self) -> None:
        self.runtime.device.synchronize()

    def close(self, *, keep_tensors: bool = False) -> None:
        """Remove the hooks and give up the spill file. Without ``keep_tensors`` the model must not be used again."""
        if self._gradients:
            self._gradients.close()
        self.runtime.close(keep_tensors)


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"The loss is {found}. It must be a tensor of one element: take its mean or its sum.")
    if not loss.requires_grad:
        raise ConfigError("The loss does not depend on any weight that needs a gradient. Check for detach or no_grad.")
