"""Give each micro-batch the factor on its loss that makes the losses of a step add up to the whole batch's.

A micro-batch weighs what its loss is the mean of. One that weighs nothing is left out: its loss is 0 / 0.
"""

import math

from ..batches.batch import Batch, Microbatch
from ..batches.iterator import Window
from ..spec.errors import as_fault
from .session import Session


def take_weighed(session: Session, window: Window | None) -> list[Microbatch]:
    """The micro-batches that count in the window's next batch, each with its weight.

    Every process calls it, with no window if it has no batch left.
    """
    pieces: list[Batch] = []
    weights: list[float] = []
    with session.ranks.together():
        if window is not None:
            pieces, weights = _split(session, window.take())
    if session.is_pipeline:
        weights = session.ranks.gather(weights)[0]
    return [Microbatch(piece, weight) for piece, weight in zip(pieces, weights, strict=True) if weight]


def _split(session: Session, batch: Batch) -> tuple[list[Batch], list[float]]:
    pieces = batch.split(session.job.microbatches)
    rows = sum(piece.samples for piece in pieces)  # A collate function may have dropped or repeated samples.
    with as_fault():
        counts = [session.objective.count(piece.data) for piece in pieces]
    return pieces, [
        batch.samples * piece.samples / rows if count is None else count
        for piece, count in zip(pieces, counts, strict=True)
    ]


class StepWeights:
    """The weight of a step's batches on all replicas, which each loss is divided by before its backward pass.

    Batches too large to read ahead are taken to weigh as much per sample as the others, until the last has been read.
    """

    def __init__(self, session: Session, window: Window) -> None:
        self._session, self._taken = session, 0.0
        self._is_sum = session.objective.reduction.over == "sum"
        with session.ranks.together():
            ready = window.read_ahead()
            weight = sum(sum(_split(session, batch)[1]) for batch in ready)
        weight, samples = session.sum_over_replicas([weight, sum(batch.samples for batch in ready)])
        self._is_estimate = samples != window.samples
        self.total = (weight or samples) * window.samples / samples if self._is_estimate else weight

    def take(self, window: Window | None) -> list[Microbatch]:
        weighed = take_weighed(self._session, window)
        self._taken += sum(weight for _, weight in weighed)
        return weighed

    def settle(self) -> float:
        """Call on every process once its last batch is taken. Returns the factor on what was summed before."""
        if not self._is_estimate:
            return 1.0
        estimate, [self.total] = self.total, self._session.sum_over_replicas([self._taken])
        return estimate / self.total if self.total and not math.isclose(estimate, self.total) else 1.0

    def share(self, weighed: list[Microbatch]) -> float:
        return sum(weight for _, weight in weighed) / self.total

    def scaled(self, weighed: list[Microbatch], scale: float) -> list[Microbatch]:
        """Each with the factor on its loss, which includes the loss scale."""
        return [Microbatch(piece, scale if self._is_sum else weight / self.total * scale) for piece, weight in weighed]
