"""Run one stage alone through a batch's schedule, so that its memory can be planned before any other waits on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cut import Gradients, Handover
from .stage import Forward, Stage


def rehearse(stage: Stage, count: int, forward: Forward, data: Callable[[], Any], sample: Handover) -> Tensor:
    """Hold what ``count`` micro-batches like ``sample`` would. Returns a loss whose backward has nothing left to do."""
    sent: dict[int, Handover | Tensor] = {}
    sent_back: list[Gradients] = []
    backwards = iter(stage.backward_order(count))

    def backward(piece: int) -> None:
        result = sent.pop(piece)
        gradients = result.stand_in_gradients() if isinstance(result, Handover) else {}
        del result
        sent_back.append(stage.backward(piece, gradients))

    try:
        with stage.snapshot().visited():
            for piece in range(count):
                recompute = stage.recomputes(piece, count)
                sent[piece] = stage.forward(piece, forward, data, sample.detached(copy=True), recompute=recompute)
                if len(sent) == stage.ahead(count):
                    backward(next(backwards))
            for piece in backwards:
                backward(piece)
    finally:
        stage.abandon()
    return torch.zeros((), requires_grad=True).clone()
