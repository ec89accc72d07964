"""The passes of a script that runs its own backward and steps its own optimizers.

A pass's kind is known by its first module, by whether there are gradients to add to, and by which optimizers have just
stepped.
"""

from collections import Counter
from collections.abc import Hashable

from torch.optim import Optimizer

from ..runtime.runtime import Runtime
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from .kinds import PassKind, Recording
from .limits import Limits
from .passes import Passes
from .plans import Plans
from .report import Report
from .tensors import TensorRegistry


class ScriptPasses:
    def __init__(
        self,
        runtime: Runtime,
        limits: Limits,
        tensors: TensorRegistry,
        plans: Plans,
        passes: Passes,
        report: Report,
        options: MemoryOptions,
    ) -> None:
        self._runtime, self._limits, self._tensors, self._options = runtime, limits, tensors, options
        self._plans, self._passes, self._report = plans, passes, report
        self.count = 0  # of the passes that have come to their end
        self._attempts: Counter[Hashable] = Counter()  # passes of a kind whose trace was not kept
        self._stepped: set[int] = set()  # the optimizers, since the last pass
        self._stepped_at = self._passes_per_step = 0  # in passes: when the last step came, and its length
        self._last_traced: PassKind | None = None

    def begin(self, entry: Hashable, size: int, may_refuse: bool) -> None:
        """A pass whose first module is ``entry``. It switches the runtime on, or off if the pass is bypassed."""
        tensors, plans, passes, paused = self._tensors, self._plans, self._passes, self._runtime.interceptor.paused
        with paused():
            tensors.refresh()
            key = entry, any(weight.grad is not None for weight in tensors.parameters), frozenset(self._stepped)
            self._stepped.clear()
            way: PassKind | Recording | None = plans.expected(key, size)
            may_bypass = False
            if isinstance(way, PassKind) and self._runtime.kernels.are_real:
                self._ready_plan(way, may_refuse)
                way = plans.expected(key, size)
                may_bypass = bool(way and way.moves_nothing) and self._limits.may_bypass()
        if not (may_bypass and passes.bypass()):
            if not passes.watch():
                way = None
            elif way is None and self._is_worth_tracing(key):
                with paused():
                    if not plans.kinds:
                        tensors.find_optimizers()
                    way = plans.recording(key, entry, size, is_driven=False)
        passes.start(way, is_last=self.count - self._stepped_at + 1 >= self._passes_per_step)

    def end(self, is_whole: bool) -> None:
        """End the pass under way, if there is one. Its trace is kept only if it ran to its end."""
        if not self._passes.is_under_way:
            return
        kind = self._passes.finish(is_whole)
        self.count += is_whole
        if kind and any(operator.backward for operator in kind.traces[0].operators):
            kind.traces[0].number = 1
            self._last_traced = kind
            if self._plans.keep(kind) and not self._runtime.kernels.are_real:
                self._plans.take_back(kind)
        self._runtime.interceptor.tiler.follow(self._plans.tiling())

    def check_share(self) -> None:
        """Call when an optimizer has its gradients, and has changed no weight."""
        if self._last_traced and self._tensors.optimizers and not self._plans.steps:
            with self._runtime.interceptor.paused(), self._plans.advising():
                self._plans.check_share(self._last_traced)

    def note_step(self, optimizer: Optimizer) -> None:
        """Call after an optimizer step that the script has taken itself."""
        with self._runtime.interceptor.paused():
            self._runtime.interceptor.update_plan.after_step()
        if not self._stepped:
            self._plans.steps += 1
            self._report.note_step()
            self._stepped_at, self._passes_per_step = self.count, self.count - self._stepped_at
        self._stepped.add(id(optimizer))
        self._plans.script_steps[id(optimizer)] += 1
        if self._tensors.note_step(optimizer):
            for kind in self._plans.kinds.values():
                kind.is_decided = False

    def strategy_minimum(self) -> int:
        """What the strategy needs for the last traced pass. For ``auto`` the largest operator's need will do."""
        kind = self._last_traced
        return self._plans.minimum(kind) if kind and self._options.strategy.name != "auto" else 0

    def _is_worth_tracing(self, key: Hashable) -> bool:
        """Passes whose trace is not kept, such as those with no backward, are traced the 1st, 2nd, 4th... time."""
        if key in self._plans.kinds or not self._runtime.kernels.are_real:
            return True
        self._attempts[key] += 1
        return self._attempts[key].bit_count() == 1

    def _ready_plan(self, kind: PassKind, may_refuse: bool) -> None:
        if may_refuse:
            self._limits.check()
        # Until an optimizer has stepped, its state is unknown.
        is_due = not kind.is_decided and bool(self._plans.steps or not self._tensors.optimizers)
        if is_due:
            self._limits.measure_floor()
            try:
                with self._plans.advising():
                    self._plans.decide(kind)
            except BudgetTooSmall:
                # A plan cannot move what an earlier pass made, so eviction on demand may do with less, as it just did.
                if may_refuse and (self._options.strategy.name != "auto" or self._options.budget.share is not None):
                    raise
                kind.is_decided = True
        if (kind := self._plans.kinds[kind.key]).decision:
            self._passes.follow(kind, after_trace=is_due)
