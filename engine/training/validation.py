"""Score the validation set, each sample once however many processes share the work."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple, replace

import torch
from torch import nn

from .feed import Feed, Position
from .objective import Score
from .randomness import generators_kept
from .session import Session


def validate(session: Session) -> tuple[float | None, float | None]:
    """The mean loss and the accuracy, where there are any. A signal cuts it short, and then there are none."""
    if session.val is None:
        return None, None
    runner, score = session.runner, Score()
    feed = Feed(session.val, replace(runner.deal, accumulate=1), session.job.workers, Position(), epochs=1)
    with contextlib.closing(feed), _evaluating(runner.model), generators_kept(session.fitter.device):
        while not session.signalled():
            with session.ranks.together():
                window = next(feed, None)
            if window is None:
                break
            with session.ranks.together():
                score += runner.evaluate(window.take()) if window.own else Score()
        else:
            return None, None
    loss, samples, correct, labels = session.ranks.sum(astuple(score))
    return loss / samples if samples else None, correct / labels if labels else None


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
