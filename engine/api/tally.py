"""Count and time the steps of a block, and say what they took."""

from dataclasses import asdict, replace
from time import perf_counter

from ..control.controller import Controller
from ..spec.result import Result, closing_line
from ..training.speed import Speed


class Tally:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._speed, self._last_step_at = controller, Speed(), perf_counter()
        self._steps = self._planned_steps = self._unplanned_passes = 0

    def note_step(self) -> None:
        """After an update. The step followed a plan if each of its passes did."""
        if (controller := self._controller).plans.steps == self._steps:  # A second optimizer took the same step.
            return
        now, is_planned = perf_counter(), controller.passes.unplanned == self._unplanned_passes
        self._speed.add(0, now - self._last_step_at)
        self._planned_steps += is_planned and controller.limits.decision is not None
        self._steps, self._unplanned_passes = controller.plans.steps, controller.passes.unplanned
        self._last_step_at = now

    def result(self) -> Result:
        """Of a script that updates its weights with no optimizer, each pass counts as a step."""
        controller = self._controller
        passes = controller.script.count
        return Result(
            strategy=controller.options.strategy.name,
            steps=self._steps or passes,
            planned_steps=self._planned_steps if self._steps else max(passes - controller.passes.unplanned, 0),
            step_seconds=self._speed.step_seconds,
            **asdict(replace(controller.report.usage(), peak_bytes=controller.limits.peak())),
        )

    def describe(self) -> str:
        return f"{self._controller.report.describe()}\n{closing_line(self.result(), self._controller.options.budget)}"
