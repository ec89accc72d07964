"""The training loop. It is the same under every strategy: the runner and the fitter hide the differences."""

import contextlib
import math
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ..adascale.norm import squared_norm
from ..batches.iterator import BatchIterator, Position, Window
from ..runtime.randomness import generator_state, restore_generators
from ..saving.checkpoints import find_checkpoint
from ..saving.snapshot import check_same_model
from ..saving.weights import save_weights
from ..spec.errors import BudgetTooSmall, ConfigError, TightfitError
from ..spec.result import Result
from .length import Length
from .metrics import Metrics
from .resuming import restore_session, save_session, saved_metrics, saved_position
from .schedules import Schedule
from .session import Session
from .speed import Speed
from .step import StepOutcome, Stepper
from .validation import validate, with_whole_minimum

BAD_LOSSES_ALLOWED = 10


def train(session: Session, result: Result) -> None:
    """Fills in the result's training figures, as far as the run got."""
    job = session.job
    with session.ranks.together():
        schedule = job.scheduler()
        metrics = Metrics(session.folder if session.ranks.first else None, job.tensorboard)
    session.cleanup.callback(metrics.close)
    loop = Loop(session, metrics, result)
    iterator = loop.prepare()
    try:
        loop.run(iterator, schedule)
        iterator.close()
        loop.finish()
    except TightfitError as error:
        if loop.saved is not None and not isinstance(error, Diverged):
            error.args = (f"{error} Step {loop.saved_step} is saved: continue with resume={loop.saved}",)
        raise
    finally:
        loop.report()


class Diverged(TightfitError):
    """The loss is no longer a number."""


class Loop:
    def __init__(self, session: Session, metrics: Metrics, result: Result) -> None:
        self._session, self._metrics, self._result = session, metrics, result
        self._job, self._state, self._ranks = session.job, session.state, session.ranks
        self._speed = Speed()
        self._skipped = 0
        self.saved: Path | None = None  # what to resume from
        self.saved_step = 0

    def prepare(self) -> BatchIterator:
        """Build, plan and, on resuming, load. Returns the batch iterator at the run's position."""
        session, job = self._session, self._job
        with self._ranks.together():
            checkpoint = None if job.resume is None else find_checkpoint(job.resume, session.console.warn)
        start = Position() if checkpoint is None else saved_position(checkpoint, job.batch_size)
        iterator = session.iterator(start, job.workers)
        session.cleanup.callback(iterator.close)
        # Workers are forked by the first read, which comes before the model so that they stay small.
        batches = session.first_batches(iterator)
        if checkpoint is not None:  # a share of the budget is of the job's first steps, wherever it resumes
            batches = session.first_batches(session.iterator(Position()))
        session.build(batches[0])
        session.plan(batches)  # which also gives lazy modules the shapes that a checkpoint is held to
        session.write_plan()
        if checkpoint is not None:
            with self._ranks.together():
                check_same_model(checkpoint, session.runner)
            restore_session(session, checkpoint)
            self.saved, self.saved_step = job.resume, self._state.step
        self._metrics.start(None if checkpoint is None else saved_metrics(checkpoint), self._state.step)
        return iterator

    def run(self, iterator: BatchIterator, schedule: Schedule) -> None:
        session, state = self._session, self._state
        length, stepper = Length(session), Stepper(session)
        session.signals.deferred = True
        while not length.reached(state):
            self._stop_if_signalled()
            started = time.perf_counter()
            window = self._next_window(iterator)
            with self._saving_if_refused():
                session.plan(window.read_ahead())
            with self._saving_if_cut_short():
                outcome = stepper.run(window, schedule(int(state.schedule_step), length.schedule_steps))
            session.fitter.synchronize()
            self._record(window, outcome, time.perf_counter() - started, length)
            if state.bad_losses >= BAD_LOSSES_ALLOWED:
                self._diverge()
            with self._saving_if_refused(), self._ranks.together():
                session.fitter.check()
            if length.reached(state):
                break
            # A checkpoint of weights that are no longer numbers would push out the last good one.
            if self._job.save_every and state.step % self._job.save_every == 0 and not state.bad_losses:
                self._save()
            if length.by_epochs and state.position.batch == 0:
                self._validate(announce=True)
        self._warn_of_waste(length, schedule)

    def finish(self) -> None:
        session, state = self._session, self._state
        if state.bad_losses > 1 or (state.bad_losses and not self._weights_are_finite()):
            self._diverge()
        if self._job.save_every:
            self._save()
        save_weights(session.folder / "weights", session.runner, session.fitter, self._ranks, session.info)
        session.write_plan()  # a larger batch may have changed it
        self._result.val_loss, self._result.val_accuracy = self._validate(announce=False)
        if self._result.val_loss is None and session.val is not None:
            self._stop_if_signalled()

    def report(self) -> None:
        result, dataset = self._result, self._session.train.dataset
        result.steps, result.loss = self._state.step, self._state.loss
        result.step_seconds, result.samples_per_second = self._speed.step_seconds, self._speed.samples_per_second
        if result.samples_per_second and hasattr(dataset, "__len__"):
            result.seconds_per_epoch = len(dataset) / result.samples_per_second

    def _next_window(self, iterator: BatchIterator) -> Window:
        window = next(iterator, None)
        if window is None:
            raise ConfigError(
                f"data gave no samples in epoch {self._state.position.epoch + 1}. "
                "An IterableDataset must start again each time that it is iterated."
            )
        return window

    def _record(self, window: Window, outcome: StepOutcome, seconds: float, length: Length) -> None:
        state, console = self._state, self._session.console
        state.step, state.position = state.step + 1, window.end
        if outcome.loss is not None:
            state.loss, state.bad_losses = outcome.loss, 0 if math.isfinite(outcome.loss) else state.bad_losses + 1
        figures = {**vars(outcome), "step_seconds": seconds}
        if outcome.gain is None:
            state.schedule_step += 1
        else:
            state.schedule_step += 0 if outcome.skipped else outcome.gain
            figures["invariant_step"] = state.schedule_step
        self._skipped += bool(outcome.skipped)
        self._speed.add(window.samples, seconds)
        self._metrics.record(state.step, figures)
        if outcome.loss is not None and console.due(done := length.share_done(state)):
            speed, memory = self._speed.samples_per_second or 0.0, self._session.fitter.memory_now()
            console.progress(length.label(state), done, outcome.loss, speed, memory)

    def _warn_of_waste(self, length: Length, schedule: Schedule) -> None:
        """Say so where many steps did not train as the user will think they did."""
        state, total, warn = self._state, length.schedule_steps, self._session.console.warn
        if self._skipped * 2 > state.step:
            warn(
                f"{self._skipped} of {state.step} steps overflowed fp16 and were skipped. "
                "The loss scale takes some steps to settle: train for longer, or use precision=bf16."
            )
        ran_out = state.estimator is not None and state.schedule_step > total + state.estimator.scale
        if ran_out and schedule(total, total) != schedule(0, total):
            warn(
                f"AdaScale took {state.schedule_step:.0f} scale-invariant steps on a schedule of {total}. "
                f"Set invariant_steps={total} to end the run with its schedule."
            )

    def _validate(self, announce: bool) -> tuple[float | None, float | None]:
        try:
            loss, accuracy = validate(self._session)
        except TightfitError as error:  # such as an unreadable file, or a batch that is too large
            traceback.clear_frames(error.__traceback__)
            self._save()
            if isinstance(error, BudgetTooSmall):
                self._ranks.raise_together(with_whole_minimum(self._session, error))
            self._ranks.raise_together(error)
        self._metrics.plot(self._state.step, {"val_loss": loss, "val_accuracy": accuracy})
        if announce and loss is not None:
            hits = "" if accuracy is None else f" | valid accuracy {accuracy:.4f}"
            self._session.console.say(f"epoch {self._state.position.epoch} | valid loss {loss:.4f}{hits}")
        return loss, accuracy

    def _save(self) -> None:
        if self.saved is None or self.saved_step != self._state.step:
            save_session(self._session)
            self.saved, self.saved_step = self._session.folder, self._state.step

    def _stop_if_signalled(self) -> None:
        self._session.stop_if_signalled(first=self._save)

    @contextlib.contextmanager
    def _saving_if_refused(self) -> Iterator[None]:
        try:
            yield
        except BudgetTooSmall as refusal:
            self._save()
            self._ranks.raise_together(refusal)

    @contextlib.contextmanager
    def _saving_if_cut_short(self) -> Iterator[None]:
        """The fitter refuses within a step only before any update, so the step can be taken back."""
        session = self._session
        state, generators = self._state.to_json(), generator_state(session.fitter.device)
        try:
            yield
        except BudgetTooSmall as refusal:
            if self._ranks.size > 1 and refusal is not self._ranks.agreed:
                raise
            traceback.clear_frames(refusal.__traceback__)  # they hold the pass's activations
            self._state.load(state)
            restore_generators(generators, session.fitter.device)
            if self.saved_step != self._state.step and next(session.runner.model.buffers(), None) is not None:
                session.console.warn("The step was cut short, so the saved buffers may have seen a part of it.")
            self._save()
            self._ranks.raise_together(refusal)

    def _weights_are_finite(self) -> bool:
        runner = self._session.runner
        with self._session.fitter.managed():
            own = sum(float(squared_norm(p)) for name, p in runner.model.named_parameters() if runner.owns(name))
        return math.isfinite(self._ranks.sum([own])[0])

    def _diverge(self) -> NoReturn:
        state = self._state
        other_precision = ", or use precision=bf16" if self._job.precision == "fp16" else ""
        self._ranks.raise_together(
            Diverged(
                f"The loss has been {state.loss} since step {state.step - state.bad_losses + 1}: it is not finite, so "
                f"the run stopped. Lower optimizer.lr, set clip_norm=1, check the data for NaN{other_precision}."
            )
        )
