"""One process's side of the buckets: what goes into them and what is done with what comes out.

Everything here runs with the runtime paused.
"""

import torch
from torch import Tensor

from ...runtime.gradients import Gradients
from .elements import Elements, Layout
from .exchange import Transfer
from .shards import Shards


class Share:
    def __init__(self, shards: Shards, elements: Elements, gradients: Gradients, sums: dict[Tensor, Tensor]) -> None:
        self._shards, self._elements, self._gradients, self._sums = shards, elements, gradients, sums
        self._numbers = {weight: number for number, weight in enumerate(gradients.weights)}
        self._layouts = {tensor: Layout(tensor) for tensor in (*shards.weights, *shards.own.values())}

    def begin_sum(self, weight: int) -> None:
        own = self._shards.own.get(weight)
        if own is not None and own not in self._sums:
            is_absent = self._numbers.get(own) in self._gradients.absent_sums
            self._sums[own] = self._elements.zeros(own, self._layouts[own], is_absent)

    def put_gradient(self, transfer: Transfer, weight: int, gradient: Tensor) -> None:
        like = self._shards.weights[weight]
        for piece in transfer.bucket.pieces[weight]:
            lane = transfer.in_lane(piece, like.dtype)
            for place, window in self._elements.of(gradient, self._layouts[like], piece.span, write=False):
                lane[place].copy_(window)

    def put_zeros(self, transfer: Transfer, weight: int) -> None:
        for piece in transfer.bucket.pieces[weight]:
            transfer.in_lane(piece, self._shards.weights[weight].dtype).zero_()

    def add_gradients(self, transfer: Transfer) -> None:
        for piece in transfer.pieces(own=True):
            self.begin_sum(piece.weight)
            own, first = self._shards.own[piece.weight], self._shards.starts[piece.weight]
            total = transfer.in_lane(piece, own.dtype)  # It has been sent, so its memory is free.
            torch.sum(transfer.copies(piece, own.dtype), 0, out=total)
            span = piece.span._replace(start=piece.span.start - first, stop=piece.span.stop - first)
            for place, window in self._elements.of(self._sums[own], self._layouts[own], span, write=True):
                window.add_(total[place])

    def put_weights(self, transfer: Transfer) -> None:
        for piece in transfer.pieces(own=True):
            weight = self._shards.weights[piece.weight]
            copies = transfer.copies(piece, weight.dtype)
            for place, window in self._elements.of(weight, self._layouts[weight], piece.span, write=False):
                copies[:, place].copy_(window)

    def take_weights(self, transfer: Transfer) -> None:
        for piece in transfer.pieces(own=False):
            weight = self._shards.weights[piece.weight]
            lane = transfer.in_lane(piece, weight.dtype)
            for place, window in self._elements.of(weight, self._layouts[weight], piece.span, write=True):
                window.copy_(lane[place])
