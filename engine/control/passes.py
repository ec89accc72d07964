"""The pass under way, and the state that the runtime is in for it."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from ..compat.dispatch import is_inside_backward
from ..profiling.recorder import Recorder
from ..runtime.on_demand import OnDemand
from ..runtime.runtime import Runtime
from ..runtime.tracer import Tracer
from .kinds import PassKind, Recording
from .limits import Limits
from .plans import Plans
from .report import Report
from .tensors import TensorRegistry

# A pass is bypassed only if twice its tensors' peak fits. One that calls this many times the modules is watched again.
_DEEPER = 1.5


class State(Enum):
    ON_DEMAND = auto()  # between passes, and in one that has no plan: tensors leave when room is needed
    TRACING = auto()  # the same, and each operator is written down
    FOLLOWING = auto()  # tensors leave and come back as the plan says
    BYPASSED = auto()  # everything fits with room to spare, and no operator is seen


@dataclass
class _Pass:
    state: State
    kind: PassKind | None
    is_last: bool  # of its step
    recording: Recording | None = None
    recorder: Recorder | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    calls: int = 0  # of modules
    most_calls: float = math.inf


class Passes:
    def __init__(self, runtime: Runtime, limits: Limits, tensors: TensorRegistry, plans: Plans, report: Report) -> None:
        self._runtime, self._limits, self._tensors, self._plans, self._report = runtime, limits, tensors, plans, report
        self._current: _Pass | None = None
        self._switched_on: ExitStack | None = None
        self.is_mid_step = False  # whether driven passes have run since the last update, and more will
        self.unplanned = 0  # passes so far that had no plan, or did not keep to it

    @property
    def state(self) -> State:
        if self._runtime.is_bypassed:
            return State.BYPASSED
        return self._current.state if self._current else State.ON_DEMAND

    @property
    def is_under_way(self) -> bool:
        return self._current is not None

    def start(self, way: PassKind | Recording | None, is_last: bool, is_dry_run: bool = False) -> None:
        """Follow a kind's plan, record a trace, or do neither. Call with the runtime on, unless it is bypassed."""
        runtime, tiler = self._runtime, self._runtime.interceptor.tiler
        runtime.ledger.replay_seconds = 0.0
        runtime.interceptor.update_plan.clear()
        kind = way.kind if isinstance(way, Recording) else way
        current = _Pass(State.ON_DEMAND, kind, is_last)
        if kind and runtime.is_bypassed:
            current.state, current.most_calls = State.BYPASSED, _DEEPER * kind.calls
        elif kind:
            with runtime.interceptor.paused(), current.cleanup as cleanup:
                cleanup.callback(tiler.follow, tiler.rule)
                tiler.follow(kind.rule)
                if isinstance(way, Recording):
                    self._start_tracing(current, way, is_dry_run)
                elif kind.follower and runtime.kernels.are_real:
                    self._start_following(current, kind)
                current.cleanup = cleanup.pop_all()
        if current.state is State.ON_DEMAND and not runtime.is_bypassed:
            current.cleanup.enter_context(runtime.interceptor.using(OnDemand(runtime.storages, runtime.kernels)))
        self._current = current

    def finish(self, is_whole: bool) -> PassKind | None:
        """However the pass ended, every live tensor can be read afterwards. Returns its kind if that got a trace."""
        runtime, current, self._current = self._runtime, self._current, None
        assert current
        kind = current.kind
        with runtime.interceptor.paused(), current.cleanup:
            if kind and current.state is State.FOLLOWING:
                self._stop_following(kind, current.is_last, is_whole)
            runtime.storages.end_pass()
            if kind and current.recording and current.recorder and is_whole:
                kind.traces.append(current.recording.finish(current.recorder))
        if kind and current.state is not State.BYPASSED:
            kind.calls = max(kind.calls, current.calls)
        if is_whole and not (kind and current.state in (State.FOLLOWING, State.BYPASSED) and not kind.misses):
            self.unplanned += 1
        self._limits.after_pass()
        return kind if current.recording and is_whole else None

    def follow(self, kind: PassKind, after_trace: bool = False, unloaded: int = 0) -> None:
        """Hold the process to this kind's plan from now on."""
        decision, runtime, drive = kind.decision, self._runtime, self._plans.drive
        assert decision and kind.follower
        if decision is self._limits.decision and not after_trace:
            return self._limits.resume()
        self._limits.follow(decision, unloaded)
        self._report.follow(decision)
        if kind.is_driven and drive:
            drive.gradients.absent_states, drive.gradients.absent_sums = decision.absent_states, decision.absent_sums
            drive.gradients.sums_on_disk = decision.sums_on_disk
            drive.gradients.reach_update = kind.follower.reach_update
        if after_trace:
            runtime.ledger.admit(0)
            self._report.start_planned_peak()

    def note_backward(self) -> None:
        if self._current and self._current.recorder:
            self._current.recorder.in_backward = True

    def note_call(self) -> bool:
        """Count a module's call. Says whether a bypassed pass has gone so much deeper that it must be watched."""
        if (current := self._current) is None:
            return False
        current.calls += 1
        return current.calls > current.most_calls

    def _start_tracing(self, current: _Pass, recording: Recording, is_dry_run: bool) -> None:
        runtime, kind = self._runtime, recording.kind
        on_peak = self._limits.before_trace(is_dry_run, kind.is_driven)
        current.state, current.recording = State.TRACING, recording
        current.recorder = recording.recorder(on_peak, is_dry_run)
        if not kind.is_driven:
            self._tensors.hook(kind.trained, anew=True)
        has_run = self.is_mid_step if kind.is_driven else self.unplanned
        if not (is_dry_run or self._report.has_stepped or has_run):  # The tensors' peak is counted from the first pass.
            runtime.ledger.admit(0)
            self._report.reset()
        tracer = Tracer(runtime.storages, runtime.kernels, current.recorder, is_dry_run)
        current.cleanup.enter_context(runtime.interceptor.using(tracer))

    def _start_following(self, current: _Pass, kind: PassKind) -> None:
        assert kind.follower
        tensors = self._tensors
        self.follow(kind)
        if kind.is_driven:
            tensors.refresh()
        else:
            tensors.hook(kind.trained)
        if not (self.is_mid_step and kind.is_placed):
            self._plans.place(kind)
        kind.follower.begin_pass((lambda number: tensors.states[kind.trained[number]]) if current.is_last else None)
        current.state = State.FOLLOWING
        current.cleanup.enter_context(self._runtime.interceptor.using(kind.follower))

    def _stop_following(self, kind: PassKind, is_last: bool, is_whole: bool) -> None:
        assert kind.follower and kind.decision
        kind.follower.end_pass()
        if not is_whole:
            kind.follower.forget_sizes()
        kind.misses = 0 if kind.follower.has_kept_to_plan else kind.misses + 1
        if is_last and not (kind.is_driven or kind.misses) and kind.decision.plan.actions:
            states, parameters = self._tensors.states, kind.traces[0].parameters
            updates = ((n, kind.named[parameters[n].storage], states[index]) for n, index in enumerate(kind.trained))
            self._runtime.interceptor.update_plan.expect(kind.follower.reach_update, updates)

    # A script's block has the runtime on between its calls, and off while it is bypassed.

    @property
    def is_switched_on(self) -> bool:
        return self._switched_on is not None

    def watch(self) -> bool:
        """Have the runtime on, if it can be switched now. Says whether it is."""
        if not self.is_switched_on and self._may_switch():
            self.switch_on()
            self._runtime.is_bypassed = False
            with self._runtime.interceptor.paused():
                self._tensors.adopt()
        return self.is_switched_on

    def bypass(self) -> bool:
        """Bring every tensor back and switch the runtime off, if that can be done now. Says whether it is off."""
        if self.is_switched_on and self._may_switch() and self._runtime.bring_all_back():
            self._tensors.unhook()
            self.switch_off()
            self._runtime.is_bypassed = True
        return not self.is_switched_on

    def switch_on(self) -> None:
        if self._switched_on is None:
            self._switched_on = ExitStack()
            self._switched_on.enter_context(self._runtime.on(watching=True))
            if self._current:
                self._current.most_calls = math.inf

    def switch_off(self) -> None:
        if self._switched_on is not None:
            stack, self._switched_on = self._switched_on, None
            has_fast_path = torch.backends.mha.get_fastpath_enabled()  # The script may have set it meanwhile.
            stack.close()
            torch.backends.mha.set_fastpath_enabled(has_fast_path)

    def _may_switch(self) -> bool:
        """Inference mode and backward put the dispatcher's settings back when they end."""
        may_switch = self._runtime.interceptor.hook.may_switch(is_on=self.is_switched_on)
        return may_switch and not (torch.is_inference_mode_enabled() or is_inside_backward())
