"""One optimizer step: a window's passes, then whatever needs the whole gradient, then the update.

Each batch's loss is weighted by its share of the window's samples, so the gradients of all batches and replicas add up
to the whole window's, however unequal the batches are.
"""

import contextlib
import math
from dataclasses import dataclass

from torch import Tensor

from ..batches.iterator import Window
from ..distributed.replicas import Replicas
from .gradients import WholeGradients
from .session import Session


@dataclass
class StepOutcome:
    loss: float
    lr: float  # the schedule's rate for the first group, before any gain
    gain: float | None = None
    grad_norm: float | None = None  # before clipping; known only where the step needed it
    loss_scale: float | None = None
    skipped: bool | None = None


class Stepper:
    def __init__(self, session: Session) -> None:
        self._job, self._runner = session.job, session.runner
        self._fitter, self._ranks, self._state = session.fitter, session.ranks, session.state
        self._gradients = WholeGradients(self._runner, self._fitter)
        self._groups = self._runner.optimizer.param_groups
        self._base_rates = [float(group["lr"]) for group in self._groups]
        self._replicas = None
        if self._runner.shard.replicas > 1:
            self._replicas = Replicas(self._runner.model, self._fitter, self._ranks, session.console.warn)

    def run(self, window: Window, rate_factor: float) -> StepOutcome:
        # Weights may be updated during the last backward pass, so the rates come first.
        for group, base in zip(self._groups, self._base_rates, strict=True):
            group["lr"] = base * rate_factor
        scale = self._state.loss_factor
        outcome = StepOutcome(math.nan, self._groups[0]["lr"])
        terms, batch_squares = self.passes(window)
        if self._job.clip_norm is not None or self._state.loss_scale or self._state.estimator is not None:
            self._prepare_update(outcome, window, batch_squares, scale)
        self._fitter.step(skip=bool(outcome.skipped))
        # Read last: on a GPU this waits for the device, which by now has the whole step queued.
        with self._fitter.managed():
            own_loss = sum(term.item() for term in terms) / scale
        outcome.loss = self._ranks.sum([own_loss])[0]
        return outcome

    def passes(self, window: Window) -> tuple[list[Tensor], list[float]]:
        """Leave the window's gradient in ``.grad``.

        Returns the loss's terms and, under AdaScale, each group's mean squared norm of a single batch's gradient.
        """
        terms: list[Tensor] = []
        squares = [0.0] * len(self._groups)
        for turn in range(math.ceil(window.batches / self._runner.shard.replicas)):
            # A replica that meets an unreadable sample or outgrows its budget stops the others here.
            with self._ranks.together() if self._replicas else contextlib.nullcontext():
                if turn < window.own:
                    terms += self._train(window, turn, squares)
            if self._replicas:
                self._replicas.end_round()
        if self._state.estimator is not None:
            self._gradients.bring_back()
        else:
            self._runner.sum_tied_gradients()
        if self._replicas:
            self._replicas.end_window()
        return terms, squares

    def _train(self, window: Window, turn: int, squares: list[float]) -> list[Tensor]:
        batch = window.take()
        weight = batch.samples / window.samples
        terms = self._runner.train(batch, weight * self._state.loss_factor, last=turn == window.own - 1)
        if self._state.estimator is not None:
            self._runner.sum_tied_gradients()
            for index, square in enumerate(self._gradients.squared_norms()):
                # A mean weighted by samples keeps the variance estimate unbiased when a batch is short.
                squares[index] += square / weight
            self._gradients.set_aside()
        return terms

    def _prepare_update(self, outcome: StepOutcome, window: Window, batch_squares: list[float], scale: float) -> None:
        """Check for overflow, apply AdaScale's gain, unscale and clip."""
        count = len(self._groups)
        # Every replica has the same summed gradient, so the first speaks for all.
        own = self._gradients.squared_norms() if self._runner.shard.replica == 0 else [0.0] * count
        sums = [value / scale**2 for value in self._ranks.sum([*own, *batch_squares, *self._gradients.present()])]
        squares, batch_squares, present = sums[:count], sums[count : 2 * count], sums[2 * count :]
        outcome.grad_norm = math.sqrt(sum(squares))
        if self._state.loss_scale is not None:
            outcome.loss_scale, outcome.skipped = scale, not math.isfinite(outcome.grad_norm)
            self._state.loss_scale.update(outcome.skipped)
        if (estimator := self._state.estimator) is not None:
            totals = [square if used else None for square, used in zip(squares, present, strict=True)]
            estimator.update([window.batches * square for square in batch_squares], totals, window.batches)
            outcome.gain = estimator.gain()
            for index, group in enumerate(self._groups):
                group["lr"] *= estimator.gain(index)
        clip = 1.0 if self._job.clip_norm is None else min(1.0, self._job.clip_norm / (outcome.grad_norm + 1e-6))
        if clip != scale and not outcome.skipped:
            self._gradients.multiply(clip / scale)
