"""Score the validation set, each sample once however many processes share the work."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple, replace

import torch
from torch import nn

from ..batches.batch import Dimensions, is_within
from ..batches.iterator import BatchIterator, Position
from ..runtime.randomness import generators_kept
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall
from .objective import Score
from .session import Session


def validate(session: Session) -> tuple[float | None, float | None]:
    """The mean loss and the accuracy, where there are any. A signal cuts it short, and then there are none."""
    if session.val is None:
        return None, None
    runner, score = session.runner, Score()
    with _one_pass(session, session.job.workers) as iterator, generators_kept(session.fitter.device):
        while not session.signalled():
            with session.ranks.together():
                window = next(iterator, None)
            if window is None:
                break
            with session.ranks.together():
                score += runner.evaluate(window.take()) if window.own else Score()
        else:
            return None, None
    loss, samples, correct, labels = session.ranks.sum(astuple(score))
    return loss / samples if samples else None, correct / labels if labels else None


def with_whole_minimum(session: Session, refusal: BudgetTooSmall) -> BudgetTooSmall:
    """A refusal knows only the first operator that did not fit. Call after saving: the model is spent by this."""
    runner, minimum = session.runner, refusal.minimum_bytes or 0

    def evaluate_the_largest() -> None:
        seen: list[Dimensions] = []
        with _one_pass(session, workers=0) as iterator:
            for batch in (window.take() for window in iterator if window.own):
                if not is_within(batch.dimensions, seen):
                    seen.append(batch.dimensions)
                    runner.evaluate(batch)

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
