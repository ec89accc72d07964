"""Score the validation set, each sample once however many processes share the work."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from ..batches.batch import Batch, Dimensions, Microbatch, growth
from ..batches.iterator import BatchIterator, Position
from ..runtime.randomness import generators_kept
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall, ConfigError, as_fault
from ..spec.progress import stage
from ..spec.result import Result
from ..tasks.generation import Generating
from ..tasks.rouge import rouge
from .scoring import Score, evaluating
from .session import Session
from .weighting import take_weighed

MetricValues = dict[str, float | None]  # by val_NAME


def validate(session: Session) -> MetricValues | None:
    """The loss, the accuracy and the metrics; or None if a signal cut it short."""
    if session.ranks.max([session.objective.is_watching])[0]:
        _watch_one_pass(session)
    with stage("Validating", only_if_slow=True):
        scored = _score(session, session.job.workers, batches=None)
    if scored is None:
        return None
    score, weight = scored
    # A class of the user's may have the name of one of the task's.
    own = {f"val_{name}": value for name, value in score.values().items() if not session.job.metrics.get(name)}
    metrics: MetricValues = {"val_loss": None, "val_accuracy": None, **session.metrics.compute(), **own}
    if weight:
        metrics["val_loss"] = score.loss if session.objective.reduction.over == "sum" else score.loss / weight
    return metrics


def try_one_batch(session: Session) -> bool:
    """Raise if a metric does not suit the job, so that this is found before training. Otherwise return True."""
    scored = _score(session, workers=0, batches=1)
    session.metrics.reset()
    score, weight = scored or (Score(), 0.0)
    if (
        session.job.keep_best == "val_accuracy"
        and not session.job.metrics
        and weight
        and "accuracy" not in score.ratios
    ):
        session.ranks.raise_together(
            ConfigError(
                "keep_best=val_accuracy needs a class index for each sample. "
                "Add metrics=[accuracy] for tokens or for labels of 0 and 1, or set keep_best=val_loss."
            )
        )
    return True


def report_metrics(metrics: MetricValues, session: Session, result: Result) -> None:
    result.val_loss, result.val_accuracy = metrics["val_loss"], metrics["val_accuracy"]
    result.metrics = {name: value for name, value in metrics.items() if name not in ("val_loss", "val_accuracy")}
    scorers = session.metrics
    result.lower_is_better = [n for n in result.metrics if scorers.lower_is_better.get(scorers.metric_of(n) or n)]


def with_whole_minimum(session: Session, refusal: BudgetTooSmall) -> BudgetTooSmall:
    """A refusal knows only the first operator that did not fit. Call after saving: the model is spent by this."""
    runner, minimum = session.runner, refusal.minimum_bytes or 0

    def evaluate_the_largest() -> None:
        seen: list[Dimensions] = []
        with _one_pass(session, workers=0) as iterator:
            for batch in (window.take() for window in iterator if window.own):
                if growth(batch.dimensions, seen) > 1:
                    seen.append(batch.dimensions)
                    runner.evaluate([Microbatch(piece, 1.0) for piece in batch.split(session.job.microbatches)])

    if not session.is_pipeline:  # whose stages would write what they receive into memory that is not there
        limits = session.controller.limits
        minimum = max(minimum, limits.process.budget_for(limits.largest_operator(evaluate_the_largest)))
    minimum = int(session.ranks.max([minimum])[0])
    return BudgetTooSmall(
        f"budget={session.job.memory.budget} is too small for validation. "
        f"Rerun with budget={format_bytes(minimum, round_up=True)}, or lower batch_size.",
        minimum,
    )


def _score(session: Session, workers: int, batches: int | None) -> tuple[Score, float] | None:
    """The sums over all processes, and the weight of the losses in them."""
    ranks, score, weight = session.ranks, Score(), 0.0
    is_sum = session.objective.reduction.over == "sum"
    with _one_pass(session, workers) as iterator:
        windows = itertools.islice(iterator, batches)
        while not session.signalled():
            with ranks.together():
                window = next(windows, None)
            if window is None:
                break
            weighed = take_weighed(session, window if window.own else None)
            weight += sum(own for _, own in weighed)
            with ranks.together(), as_fault():
                if weighed:
                    score += session.runner.evaluate(
                        [Microbatch(piece, 1 if is_sum else own) for piece, own in weighed]
                    )
                if weighed and session.metrics.has_rouge:
                    score += sum(
                        (_rouge(session, piece, is_trial=batches is not None) for piece, _ in weighed), Score()
                    )
            del weighed  # or two batches are alive while the next is read
        else:
            return None
    return score.over(ranks), session.sum_over_replicas([weight])[0]


def _rouge(session: Session, batch: Batch, is_trial: bool) -> Score:
    """A trial only finds out whether the model can generate, since whole texts would hold up the first step."""
    task = cast(Generating, session.task)
    exchanges, limits = task.exchanges(batch.data), {"max_new_tokens": 2, "min_new_tokens": 0} if is_trial else {}
    with session.controller.unplanned(), session.objective.autocast():
        texts = task.write(session.runner.model, [prompt for prompt, _ in exchanges], **limits)
    return Score(ratios={"rouge": (rouge(texts, [reference for _, reference in exchanges]) * len(texts), len(texts))})


def _watch_one_pass(session: Session) -> None:
    """Without training, nothing has shown yet how the loss counts its labels."""
    with _one_pass(session, workers=0) as iterator, session.ranks.together(), as_fault():
        window = next(iterator, None)
        if window is not None and window.own:
            session.runner.evaluate([Microbatch(window.take().split(session.job.microbatches)[0], 1.0)])
    session.metrics.reset()


@contextlib.contextmanager
def _one_pass(session: Session, workers: int) -> Iterator[BatchIterator]:
    """The validation set's batches, with the model set to evaluate them."""
    assert session.val is not None
    iterator = BatchIterator(session.val, replace(session.runner.shard, accumulate=1), workers, Position(), epochs=1)
    with contextlib.closing(iterator), evaluating(session.runner.model), generators_kept(session.controller.device):
        yield iterator
