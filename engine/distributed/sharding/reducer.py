"""Reduce gradients into their owners' sums while backward runs, and gather the weights after the update."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...control.controller import Controller
from ...planning.sharding import as_sharded, lane_bytes
from ...residency.trace import Trace
from ...runtime.gradients import Gradients
from ..ranks import Ranks
from ..reducing.exchange import IN_USE
from ..reducing.reducer import BucketReducer
from ..reducing.reduction import Reduction
from ..reducing.schedule import Schedule, aligned
from .independence import MakeOptimizer, require_independence
from .shards import Shards
from .share import Share


class ShardReducer(BucketReducer):
    shards: Shards
    _packer: Share

    def __init__(
        self,
        optimizer: Optimizer,
        make_optimizer: MakeOptimizer,
        controller: Controller,
        ranks: Ranks,
        processes: int,
        *,
        rounds: int,
        holds_passes: bool,
        for_gpu: bool,
    ) -> None:
        """Each batch takes ``rounds`` rounds. With fewer ``ranks`` than ``processes`` it can only plan, which it does
        for the largest share."""
        super().__init__(controller, ranks, holds_passes)
        self._optimizer, self._make_optimizer = optimizer, make_optimizer
        self._processes, self._rounds, self._for_gpu = processes, rounds, for_gpu
        # Sees each of this process's own gradients, with its weight's number, before it is mixed with the others'.
        self.measure: Callable[[int, Tensor], None] | None = None
        self._lane = 0

    def divide(self) -> None:
        if self._lane:
            return
        rank = self._ranks.rank if self._ranks.size == self._processes else None
        with self._controller.managed():
            require_independence(self._optimizer, self._make_optimizer)
            self.shards = Shards(self._optimizer, self._processes, rank)
        self._weights, self._own = self.shards.weights, self.shards.own
        self._lane = aligned(lane_bytes(sum(self.shards.share_bytes), self._processes, self._for_gpu))
        self.reserved_bytes = IN_USE * 2 * self._lane * self._processes  # A bucket has its lanes and its copies.

    def start(self) -> None:
        super().start()
        self._everything = self._schedule_of(range(len(self._weights)))

    def end_window(self) -> None:
        self.shards.follow_weights()
        super().end_window()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """No process may refuse halfway: the others would have updated their shares."""
        with self._controller.without_refusal():
            yield
            with self._paused():
                for bucket in self._everything.buckets:
                    self._packer.send_weights(transfer := self._exchange.open(bucket))
                    self._exchange.track(transfer, self._packer.take_weights)
                self._exchange.finish()
            torch.autograd.graph.increment_version(self.shards.weights)

    def _new_packer(self, gradients: Gradients) -> Share:
        return Share(self.shards, self._elements, gradients, self.sums)

    def _as_reduced(self, trace: Trace, gradients: Gradients) -> Trace:
        numbers = {weight: number for number, weight in enumerate(gradients.weights)}
        homes = {
            numbers[weight]: numbers[self._own[index]] if index in self._own else None
            for index, weight in enumerate(self._weights)
            if weight in numbers
        }
        return as_sharded(trace, homes, self.reserved_bytes, self._holds_passes)

    def _schedule_of(self, order: Iterable[int]) -> Schedule:
        itemsizes = [weight.element_size() for weight in self._weights]
        return Schedule([order], self.shards.spans, itemsizes, self._processes, self._lane)

    def _rounds_in_turn(self, is_last: bool) -> int:
        return self._rounds

    def _take(self, reduction: Reduction, index: int, gradient: Tensor) -> bool:
        self._packer.begin_sum(index)
        if is_accepted := reduction.accepts(index):
            self._send(reduction, index, gradient)
        return is_accepted

    def _send(self, reduction: Reduction, index: int, gradient: Tensor) -> None:
        super()._send(reduction, index, dense := self._elements.dense(gradient))
        if self.measure:
            with self._elements.resident(dense):
                self.measure(index, dense)
