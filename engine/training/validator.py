"""Validate a run when that is due, and pass the metrics on to its history, its best weights and its result."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..control.dry_run import in_fork
from ..spec.errors import BudgetTooSmall
from ..spec.result import Result
from .best import Best
from .console import describe_metrics
from .history import History
from .length import Length
from .recovery import Recovery
from .session import Session
from .validation import MetricValues, report_metrics, try_one_batch, validate, with_whole_minimum


class Validator:
    def __init__(self, session: Session, history: History, recovery: Recovery) -> None:
        self._session, self._job, self._state = session, session.job, session.state
        self._history, self._recovery = history, recovery
        self.best = Best(session)
        self._latest: tuple[int, MetricValues] | None = None  # of this process, with its step

    def prepare(self, resumed: Path | None) -> None:
        """``resumed`` is the folder of the run that this one continues."""
        if self._job.metrics or self._job.keep_best == "val_accuracy":
            session = self._session
            # Where a fork gets through it, the model that trains need not see the batch.
            if session.ranks.size > 1 or not in_fork(session.controller, partial(try_one_batch, session)):
                with self._naming_the_minimum():
                    try_one_batch(session)
        if resumed is not None:
            self.best.take_over(resumed)

    def follows(self, length: Length) -> bool:
        """Whether the step that has just ended is to be validated."""
        state = self._state
        if self._session.val is None or not state.step:
            return False
        if length.reached(state):
            return True
        if self._job.eval_every:
            return state.step % self._job.eval_every == 0
        return (length.by_epochs or self.best.watched is not None) and state.position.batch == 0

    def run_if_due(self, length: Length) -> None:
        state = self._state
        if self.follows(length) and state.validation.get("step") != state.step:
            metrics, is_best = self._run()
            where = f"step {state.step}" if self._job.eval_every else f"epoch {state.position.epoch}"
            if described := describe_metrics(metrics):
                self._session.console.say(f"{where} | {described}{' | best so far' * is_best}")

    def run_last(self) -> None:
        if self._session.val is not None and self._metrics_now() is None:
            self._run()

    def report(self, result: Result) -> None:
        if (metrics := self._metrics_now()) is not None:
            report_metrics(metrics, self._session, result)
        if (record := self.best.record) is not None:
            result.best_step, result.best_value = record["step"], record["value"]

    def _metrics_now(self) -> MetricValues | None:
        return self._latest[1] if self._latest is not None and self._latest[0] == self._state.step else None

    def _run(self) -> tuple[MetricValues, bool]:
        session, state = self._session, self._state
        with self._naming_the_minimum(), self._recovery.between_steps():
            metrics = validate(session)
            if metrics is None:
                session.stop_if_signalled()
            assert metrics is not None
            with session.ranks.together():
                self.best.check(metrics)
            is_best = self.best.observe(metrics)
        self._latest, state.validation["step"] = (state.step, metrics), state.step
        self._history.add(state.step, metrics)
        self._history.flush()
        return metrics, is_best

    @contextlib.contextmanager
    def _naming_the_minimum(self) -> Iterator[None]:
        try:
            yield
        except BudgetTooSmall as refusal:
            self._session.ranks.raise_together(with_whole_minimum(self._session, refusal))
