"""One optimizer step: a window's passes, then whatever needs the whole gradient, then the update.

Each loss is weighted by its share of the window's labels, so the gradients of all batches and replicas add up to the
whole window's, however unequal the batches are.
"""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..batches.batch import Microbatch
from ..batches.iterator import Window
from ..spec.errors import as_fault
from .scoring import Score
from .session import Session
from .weighting import StepWeights


@dataclass
class StepOutcome:
    loss: float | None  # None if its batches had no labels, and nothing was updated
    lr: float  # the schedule's rate for the first group, before any gain
    gain: float | None = None
    grad_norm: float | None = None  # before clipping; known only where the step needed it
    loss_scale: float | None = None
    skipped: bool | None = None
    of_task: dict[str, float] = field(default_factory=dict)  # its own metrics, such as DPO's rewards


@dataclass
class Passes:
    """What a window's passes leave beside the gradient in ``.grad``."""

    squares: list[float]  # under AdaScale, each group's mean squared norm of a single batch's gradient
    terms: list[tuple[Tensor, float]] = field(default_factory=list)  # scaled losses, and a correction to each
    batches: int = 0  # those of this replica that had labels
    has_labels: bool = False  # on any replica

    def correct(self, factor: float) -> None:
        self.terms = [(term, factor * before) for term, before in self.terms]
        self.squares = [factor * square for square in self.squares]


class Stepper:
    def __init__(self, session: Session) -> None:
        self._session, self._job, self._runner = session, session.job, session.runner
        self._controller, self._ranks, self._state = session.controller, session.ranks, session.state
        self._gradients = self._runner.gradients()
        self._groups = self._runner.optimizer.param_groups
        self._base_rates = [float(group["lr"]) for group in self._groups]
        self._replicas = self._runner.replicas(session.console.warn)

    def run(self, window: Window, rate_factor: float) -> StepOutcome:
        # Weights may be updated during the last backward pass, so the rates come first.
        for group, base in zip(self._groups, self._base_rates, strict=True):
            _set_rate(group, base * rate_factor)
        scale = self._state.loss_factor
        outcome = StepOutcome(None, self._base_rates[0] * rate_factor)
        passes = self.passes(window)
        if not passes.has_labels:
            return outcome
        if self._job.clip_norm is not None or self._state.loss_scale or self._state.estimator is not None:
            self._prepare_update(outcome, passes, scale)
        with self._replicas.updating() if self._replicas else contextlib.nullcontext():
            self._controller.step(skip=bool(outcome.skipped))
        # Read last: on a GPU this waits for the device, which by now has the whole step queued.
        with self._controller.managed():
            own_loss = sum(term.item() * correction for term, correction in passes.terms) / scale
            ratios = self._session.task.measure_step()
        outcome.loss = self._ranks.sum([own_loss])[0]
        if ratios:
            outcome.of_task = Score(ratios=ratios).over(self._ranks).values()
        return outcome

    def passes(self, window: Window) -> Passes:
        """Leave the window's gradient in ``.grad``."""
        passes, weights = Passes([0.0] * len(self._groups)), StepWeights(self._session, window)
        self._session.task.begin_step()
        turns = math.ceil(window.batches / self._runner.shard.replicas)
        for turn in range(turns):
            weighed = weights.take(window if turn < window.own else None)
            # Not later, since the last backward pass may update the weights.
            if turn == turns - 1 and (correction := weights.settle()) != 1:
                self._gradients.multiply(correction)
                passes.correct(correction)
            # A replica that fails or outgrows its budget stops the others here.
            with self._replicas.turn(turn == turns - 1) if self._replicas else contextlib.nullcontext(), as_fault():
                if weighed:
                    self._train(weighed, weights, passes, last=turn == window.own - 1)
            del weighed  # or two batches are alive while the next is read
        if self._state.estimator is not None:
            self._gradients.bring_back()
        else:
            self._runner.sum_tied_gradients()
        if self._replicas:
            self._replicas.end_window()
        passes.has_labels = weights.total > 0
        return passes

    def _train(self, weighed: list[Microbatch], weights: StepWeights, passes: Passes, last: bool) -> None:
        terms = self._runner.train(weights.scaled(weighed, self._state.loss_factor), last=last)
        passes.terms += [(term, 1.0) for term in terms]
        passes.batches += 1
        if self._state.estimator is not None:
            self._runner.sum_tied_gradients()
            for index, square in enumerate(self._gradients.squared_norms()):
                # A weighted mean keeps the variance estimate unbiased when a batch is short.
                passes.squares[index] += square / weights.share(weighed)
            self._gradients.set_aside()

    def _prepare_update(self, outcome: StepOutcome, passes: Passes, scale: float) -> None:
        """Check for overflow, apply AdaScale's gain, unscale and clip."""
        count = len(self._groups)
        # Where every replica has the same summed gradient, the first speaks for all.
        speaks = self._runner.shard.replica == 0 or not self._gradients.is_replicated
        own = self._gradients.squared_norms() if speaks else [0.0] * count
        *sums, batches = self._ranks.sum([*own, *passes.squares, *self._gradients.present(), passes.batches])
        sums = [value / scale**2 for value in sums]
        squares, batch_squares, present = sums[:count], sums[count : 2 * count], sums[2 * count :]
        outcome.grad_norm = math.sqrt(sum(squares))
        if self._state.loss_scale is not None:
            outcome.loss_scale, outcome.skipped = scale, not math.isfinite(outcome.grad_norm)
            self._state.loss_scale.update(outcome.skipped)
        if (estimator := self._state.estimator) is not None:
            totals = [square if used else None for square, used in zip(squares, present, strict=True)]
            measured = int(passes.batches if self._session.is_pipeline else batches)
            estimator.update([measured * square for square in batch_squares], totals, measured)
            outcome.gain = estimator.gain()
            for index, group in enumerate(self._groups):
                _set_rate(group, float(group["lr"]) * estimator.gain(index))
        clip = 1.0 if self._job.clip_norm is None else min(1.0, self._job.clip_norm / (outcome.grad_norm + 1e-6))
        if clip != scale and not outcome.skipped:
            self._gradients.multiply(clip / scale)


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):  # as torchao's optimizers keep it
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
