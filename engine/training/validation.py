"""Score the validation set, each sample once however many processes share the work."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple, replace

import torch
from torch import nn

from ..batches.batch import Dimensions, Microbatch, growth
from ..batches.iterator import BatchIterator, Position
from ..runtime.randomness import generators_kept
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall, as_fault
from .scoring import Score
from .session import Session
from .weighting import take_weighed


def validate(session: Session) -> tuple[float | None, float | None]:
    """The mean loss and the accuracy, where there are any. A signal cuts it short, and then there are none."""
    if session.val is None:
        return None, None
    runner, score, weight = session.runner, Score(), 0.0
    is_sum = session.objective.reduction.over == "sum"
    with _one_pass(session, session.job.workers) as iterator, generators_kept(session.fitter.device):
        while not session.signalled():
            with session.ranks.together():
                window = next(iterator, None)
            if window is None:
                break
            weighed = take_weighed(session, window if window.own else None)
            weight += sum(own for _, own in weighed) if session.ranks.first or not session.is_pipeline else 0
            with session.ranks.together(), as_fault():
                if weighed:
                    score += runner.evaluate([Microbatch(piece, 1.0 if is_sum else own) for piece, own in weighed])
        else:
            return None, None
    weight, loss, correct, labels = session.ranks.sum([weight, *astuple(score)])
    return loss / (1 if is_sum else weight) if weight else None, correct / labels if labels else None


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
        minimum = max(minimum, session.fitter.minimum_for(evaluate_the_largest))
    minimum = int(session.ranks.max([minimum])[0])
    return BudgetTooSmall(
        f"budget={session.job.memory.budget} is too small for validation, whose batches need more than training's. "
        f"Rerun with budget={format_bytes(minimum, round_up=True)}, or lower batch_size.",
        minimum,
    )


@contextlib.contextmanager
def _one_pass(session: Session, workers: int) -> Iterator[BatchIterator]:
    """The validation set's batches, with the model set to evaluate them."""
    assert session.val is not None
    iterator = BatchIterator(session.val, replace(session.runner.shard, accumulate=1), workers, Position(), epochs=1)
    with contextlib.closing(iterator), _evaluating(session.runner.model):
        yield iterator


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()  # some modules undo in train() what they did in eval()
        for module, training in modes:
            module.training = training
