"""Run one stage alone through a batch's schedule, so that its memory can be planned before any other waits on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..partial.cut import Gradients, Handover
from .stage import Forward, Stage


def dry_run(stage: Stage, count: int, forward: Forward, data: Callable[[], Any], sample: Handover) -> Tensor:
    """Hold what ``count`` micro-batches like ``sample`` would. Returns a loss whose backward has nothing left to do."""
    sent: dict[int, Handover | Tensor] = {}
    sent_back: list[Gradients] = []

    def backward(piece: int) -> Gradients:
        result = sent.pop(piece)
        gradients = result.stand_in_gradients() if isinstance(result, Handover) else {}
        del result
        return stage.backward(piece, gradients)

    try:
        with stage.snapshot().visited():
            for turn in stage.turns(count):
                if turn.is_forward:
                    received, recompute = sample.detached(copy=True), stage.recomputes(turn.piece, count)
                    sent_back.clear()  # A real stage has sent them by the time it receives this.
                    sent[turn.piece] = stage.forward(turn.piece, forward, data, received, recompute=recompute)
                    del received
                else:
                    sent_back.append(backward(turn.piece))
    finally:
        stage.abandon()
    return torch.zeros((), requires_grad=True).clone()
