"""``launch eval``: score saved weights on the validation set, or on all of the data if it has none."""

from functools import partial

from ..batches.iterator import Position
from ..saving.weights import load_weights
from ..spec.errors import BudgetTooSmall, ConfigError, Unsupported
from ..spec.result import Result
from ..training.reference import measure_reference
from ..training.session import Session
from ..training.validation import report_metrics, validate, with_whole_minimum
from ..training.workers import check_workers


def evaluate(session: Session, result: Result) -> None:
    with session.ranks.together():
        session.tracker.start()
    session.cleanup.callback(partial(session.tracker.finish, result))
    batches = session.build_from_start()
    if session.job.memory.budget.share is not None:  # which is a share of what training takes
        session.plan(batches)
    del batches
    try:
        if session.task.has_reference:
            _load_after_reference(session)
        metrics = validate(session)
    except BudgetTooSmall as refusal:
        session.ranks.raise_together(with_whole_minimum(session, refusal))
    session.stop_if_signalled()
    check_workers(session)
    if metrics is None or metrics["val_loss"] is None:
        session.ranks.raise_together(ConfigError("data has no label that counts, so there is nothing to score."))
    report_metrics(metrics, session, result)


def _load_after_reference(session: Session) -> None:
    assert session.job.weights
    if session.job.memory.strategy.name == "gpipe":
        refusal = Unsupported("A pipeline cannot score both DPO's reference and saved weights. Add strategy=auto.")
        session.ranks.raise_together(refusal)
    measure_reference(session, Position(), steps=0)
    with session.ranks.together(), session.controller.managed():
        load_weights(session.job.weights, session.runner.model)
