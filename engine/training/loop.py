"""The training loop. It is the same under every strategy: the runner and the controller hide the differences."""

import math
import time
from functools import partial
from typing import NoReturn

from ..adascale.norm import squared_norm
from ..batches.iterator import BatchIterator, Position, Window
from ..saving.checkpoints import find_checkpoint
from ..saving.snapshot import check_same_model
from ..saving.weights import save_weights
from ..spec.errors import BudgetTooSmall, ConfigError, TightfitError, as_fault
from ..spec.progress import stage
from ..spec.result import Result, with_resume_advice
from .history import History
from .length import Length
from .recovery import Recovery
from .reference import measure_reference
from .resuming import (
    note_data,
    note_start,
    refuse_unused_changes,
    restore_session,
    saved_logger_run,
    saved_metrics,
    saved_position,
)
from .sample import SampleAnswer
from .schedules import Schedule
from .session import Session
from .speed import Speed
from .step import StepOutcome, Stepper
from .validator import Validator
from .workers import check_workers

BAD_LOSSES_ALLOWED = 10


def train(session: Session, result: Result) -> None:
    """Fills in the result's training metrics, as far as the run got."""
    with session.ranks.together():
        schedule = session.job.scheduler()
        loop = Loop(session, result)
    iterator = loop.prepare()
    try:
        loop.run(iterator, schedule)
        iterator.close()
        loop.finish()
    except TightfitError as error:
        saved, step = loop.recovery.saved, loop.recovery.saved_step
        if saved is not None and not isinstance(error, Diverged):
            error.args = (with_resume_advice(str(error), step, saved),)
        raise
    finally:
        loop.report()


class Diverged(TightfitError):
    """The loss is no longer a number."""


class Loop:
    _length: Length  # known once the model is built

    def __init__(self, session: Session, result: Result) -> None:
        self._session, self._result = session, result
        self._job, self._state, self._ranks = session.job, session.state, session.ranks
        self._history = History(session.folder if session.ranks.first else None)
        # In this order, the logger ends after the last line is written.
        session.cleanup.callback(partial(session.tracker.finish, result))
        session.cleanup.callback(self._history.close)
        self.recovery = Recovery(session)
        self._validator = Validator(session, self._history, self.recovery)
        self._sample, self._speed = SampleAnswer(session), Speed()
        self._skipped = self._unlabelled = 0
        self._has_named_disk = False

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
        note_data(session, batches)
        with self._ranks.together():
            logger_run = session.tracker.start(saved_logger_run(session, checkpoint) if checkpoint else None)
        try:
            session.build(batches[0])
            self._length = Length(session)
            session.plan_run(batches, self._length.steps)  # which also gives lazy modules their shapes
        except BudgetTooSmall as refusal:
            if self._ranks.size == 1 or refusal is self._ranks.agreed:
                check_workers(session, refusal.minimum_bytes or 0)  # which may need more still
            raise
        session.write_plan()
        if session.task.has_reference:
            done, steps = checkpoint.run["state"]["step"] if checkpoint else 0, self._length.steps
            measure_reference(session, start, None if steps is None else max(steps - done, 0), checkpoint)
        self._sample.before_training()
        note_start(session)
        earlier = None if checkpoint is None else saved_metrics(checkpoint)
        if checkpoint is not None:
            with self._ranks.together():
                check_same_model(checkpoint, session.runner)
            with stage("Loading the checkpoint", only_if_slow=True):
                restore_session(session, checkpoint)
            if self._length.reached(self._state):
                refuse_unused_changes(session, checkpoint)
            self.recovery.resumed(job.resume)
            self._result.resumed_step = self._state.step
        self._state.logger_run = logger_run or self._state.logger_run
        self._validator.prepare(earlier and earlier.parent)
        self._history.start(earlier, self._state.step, self._state.loss)
        session.tracker.follow(self._history.path)
        return iterator

    def run(self, iterator: BatchIterator, schedule: Schedule) -> None:
        session, state, length, recovery = self._session, self._state, self._length, self.recovery
        stepper, validator = Stepper(session), self._validator
        session.signals.deferred = True
        if not length.reached(state):  # The checkpoint may be from just before a validation.
            validator.run_if_due(length)
        if length.reached(state):
            session.console.warn(
                f"No step is left to train: the checkpoint is of step {state.step}, which reaches the job's length. "
                "To train on, raise steps, epochs or invariant_steps."
            )
        while not (length.reached(state) or validator.best.is_out_of_patience):
            session.stop_if_signalled(first=recovery.save)
            started = time.perf_counter()
            with recovery.between_steps():
                with self._ranks.together(), as_fault():
                    window = self._next_window(iterator)
                    rate_factor = schedule(int(state.schedule_step), length.schedule_steps)
                check_workers(session)
                session.plan(window.read_ahead())
            may_stop_midway = len(window.ready) < window.own or session.controller.plans.traces_larger
            with stage(f"Training step {state.step + 1}", only_if_slow=True), recovery.during_a_step(may_stop_midway):
                outcome = stepper.run(window, rate_factor)
            session.controller.synchronize()
            self._record(window, outcome, time.perf_counter() - started)
            if state.bad_losses >= BAD_LOSSES_ALLOWED:
                self._diverge()
            with recovery.between_steps(), self._ranks.together():
                session.controller.check()
            if length.reached(state):
                break
            validator.run_if_due(length)
            recovery.save_if_due()
        if not length.reached(state):
            self._result.stopped_early = True
            session.console.say(
                f"Stopping at step {state.step}: {self._job.patience} validations gave no new best "
                f"{validator.best.watched} (patience)."
            )
        self._warn_of_waste(length, schedule)

    def finish(self) -> None:
        session, state = self._session, self._state
        if state.step and state.loss is None:
            self._ranks.raise_together(
                ConfigError(
                    f"Nothing was trained: no batch of the {state.step} steps had a label that counts. Check that the "
                    f"data's labels are not all {session.objective.reduction.ignore_index}, which the loss ignores."
                )
            )
        if state.bad_losses > 1 or (state.bad_losses and not self._weights_are_finite()):
            self._diverge()
        with self.recovery.saving_last(), stage("Saving the weights", only_if_slow=True), as_fault():
            save_weights(session.folder / "weights", session.runner, session.controller, self._ranks, session.info)
        session.write_plan()  # a larger batch may have changed it
        self._validator.run_last()
        self._history.flush()
        check_workers(session)
        self._sample.show()

    def report(self) -> None:
        result, dataset = self._result, self._session.train.dataset
        result.steps, result.loss = self._state.step, self._state.loss
        result.step_seconds, result.samples_per_second = self._speed.step_seconds, self._speed.samples_per_second
        if result.samples_per_second and hasattr(dataset, "__len__"):
            result.seconds_per_epoch = len(dataset) / result.samples_per_second
        result.saved_step = None if self.recovery.saved is None else self.recovery.saved_step
        self._validator.report(result)

    def _next_window(self, iterator: BatchIterator) -> Window:
        window = next(iterator, None)
        if window is None:
            raise ConfigError(
                f"data gave no samples in epoch {self._state.position.epoch + 1}. "
                "An IterableDataset must start again each time that it is iterated."
            )
        window.read_ahead()
        return window

    def _record(self, window: Window, outcome: StepOutcome, seconds: float) -> None:
        state, length, console = self._state, self._length, self._session.console
        state.step, state.position = state.step + 1, window.end
        if outcome.loss is not None:
            state.loss, state.bad_losses = outcome.loss, 0 if math.isfinite(outcome.loss) else state.bad_losses + 1
        metrics = {**vars(outcome), "step_seconds": seconds}
        metrics |= metrics.pop("of_task")
        if outcome.gain is None:
            state.schedule_step += 1
        else:
            state.schedule_step += 0 if outcome.skipped else outcome.gain
            metrics["invariant_step"] = state.schedule_step
        self._skipped += bool(outcome.skipped)
        self._unlabelled += outcome.loss is None
        self._speed.add(window.samples, seconds)
        self._history.add(state.step, metrics)
        if not self._validator.follows(length):
            self._history.flush()
        self._session.tracker.warn_of_failure()
        if not self._has_named_disk and (notice := self._session.controller.report.disk_notice()):
            self._has_named_disk = True
            console.say(notice)
        if outcome.loss is not None and console.due(done := length.share_done(state)):
            speed, memory = self._speed.samples_per_second or 0.0, self._session.controller.report.memory_now()
            console.progress(length.label(state), done, outcome.loss, speed, memory)

    def _warn_of_waste(self, length: Length, schedule: Schedule) -> None:
        """Say so where many steps did not train as the user will think they did."""
        state, total, warn = self._state, length.schedule_steps, self._session.console.warn
        if self._skipped * 2 > state.step:
            warn(
                f"{self._skipped} of {state.step} steps overflowed fp16 and were skipped. "
                "The loss scale takes some steps to settle: train for longer, or use precision=bf16."
            )
        if self._unlabelled and state.loss is not None:
            warn(f"{self._unlabelled} of {state.step} steps had no label that counts, and updated nothing.")
        ran_out = state.estimator is not None and state.schedule_step > total + state.estimator.scale
        if ran_out and schedule(total, total) != schedule(0, total):
            warn(
                f"AdaScale took {state.schedule_step:.0f} scale-invariant steps on a schedule of {total}. "
                f"Set invariant_steps={total} to end the run with its schedule."
            )

    def _weights_are_finite(self) -> bool:
        runner = self._session.runner
        with self._session.controller.managed():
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
