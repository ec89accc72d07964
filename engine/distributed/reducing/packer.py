"""One process's side of the buckets: what goes into them, and the sums that are made of what comes out.

Everything here runs with the runtime paused.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from ...runtime.gradients import Gradients
from .elements import Elements, Layout
from .exchange import Transfer
from .schedule import Span


class Packer(ABC):
    def __init__(
        self,
        weights: Sequence[Tensor],
        own: Mapping[int, Tensor],
        elements: Elements,
        gradients: Gradients,
        sums: dict[Tensor, Tensor],
    ) -> None:
        """``own`` has the optimizer's parameter for each weight of which this process keeps a sum."""
        self._weights, self._own, self._elements, self._gradients, self._sums = weights, own, elements, gradients, sums
        self._numbers = {weight: number for number, weight in enumerate(gradients.weights)}
        self._layouts = {tensor: Layout(tensor) for tensor in (*weights, *own.values())}

    def begin_sum(self, weight: int) -> None:
        own = self._own.get(weight)
        if own is not None and own not in self._sums:
            is_absent = self._numbers.get(own) in self._gradients.absent_sums
            self._sums[own] = self._elements.zeros(own, self._layouts[own], is_absent)

    def put_gradient(self, transfer: Transfer, weight: int, gradient: Tensor) -> None:
        like = self._weights[weight]
        for piece in transfer.bucket.pieces[weight]:
            lane = transfer.in_lane(piece, like.dtype)
            for place, window in self._elements.of(gradient, self._layouts[like], piece.span, write=False):
                lane[place].copy_(window)

    def put_zeros(self, transfer: Transfer, weight: int) -> None:
        for piece in transfer.bucket.pieces[weight]:
            transfer.in_lane(piece, self._weights[weight].dtype).zero_()

    @abstractmethod
    def start(self, transfer: Transfer) -> None:
        """Start the collective that reduces a full bucket."""

    @abstractmethod
    def add_gradients(self, transfer: Transfer) -> None:
        """A bucket has been reduced."""

    def _store(self, weight: int, span: Span, received: Tensor, replaces: bool = False) -> None:
        self.begin_sum(weight)
        own = self._own[weight]
        for place, window in self._elements.of(self._sums[own], self._layouts[own], span, write=True):
            (window.copy_ if replaces else window.add_)(received[place])
