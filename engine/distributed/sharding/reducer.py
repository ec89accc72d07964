"""Reduce gradients into their owners' sums while backward runs, and gather the weights after the update.

A *round* reduces one pass on every process. A gradient that the schedule does not expect, because it comes late, twice
or from a weight that no profiled pass used, stays in ``.grad`` and is sent at the round's end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...control.controller import Controller
from ...planning.sharding import as_sharded, lane_bytes
from ...planning.step import deliveries
from ...residency.trace import Trace
from ...runtime.gradients import Gradients
from ...runtime.runtime import Runtime
from ..ranks import Ranks
from .elements import Elements
from .exchange import Exchange, reserved_bytes
from .independence import MakeOptimizer, require_independence
from .reduction import Reduction
from .schedule import ALIGNMENT, Schedule, merge_orders
from .shards import Shards
from .share import Share

# What the processes tell each other of a weight: 0 if unused, 1 if used, or that a gradient of it is still to be sent.
_KEPT = 2


class ShardReducer:
    shards: Shards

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
        """Each batch takes ``rounds`` rounds. With ``holds_passes``, some passes run outside them and only add up here.

        With fewer ``ranks`` than ``processes`` it can only plan, which it does for the largest share.
        """
        self._optimizer, self._make_optimizer, self._controller, self._ranks = (
            optimizer,
            make_optimizer,
            controller,
            ranks,
        )
        self._processes, self._rounds, self._holds_passes, self._for_gpu = processes, rounds, holds_passes, for_gpu
        self.sums: dict[Tensor, Tensor] = {}  # the step's gradient so far, by the optimizer's parameter
        # Sees each of this process's own gradients, with its weight's number, before it is mixed with the others'.
        self.measure: Callable[[int, Tensor], None] | None = None
        self._indices: dict[Tensor, int] = {}
        self._orders: list[list[int]] = []  # in which each profiled pass delivered the weights
        self._repeated: set[int] = set()
        self._used: set[int] = set()  # in this step: here so far, and anywhere up to the last round
        self._reduction: Reduction | None = None
        self._rounds_left = 0

    # Planning

    def divide(self) -> None:
        if self._indices:
            return
        rank = self._ranks.rank if self._ranks.size == self._processes else None
        with self._controller.managed():
            require_independence(self._optimizer, self._make_optimizer)
            self.shards = Shards(self._optimizer, self._processes, rank)
        self._indices = {weight: index for index, weight in enumerate(self.shards.weights)}
        lane = lane_bytes(sum(self.shards.share_bytes), self._processes, self._for_gpu)
        self._lane = -(-lane // ALIGNMENT) * ALIGNMENT
        self.reserved_bytes = reserved_bytes(self._lane, self._processes)

    def adapt(self, traces: Sequence[Trace], runtime: Runtime, gradients: Gradients) -> list[Trace]:
        self._paused, self._elements = runtime.interceptor.paused, Elements(runtime.storages, gradients)
        with self._paused():
            self._share = Share(self.shards, self._elements, gradients, self.sums)
        numbers = {weight: number for number, weight in enumerate(gradients.weights)}
        indices = {numbers[weight]: index for weight, index in self._indices.items() if weight in numbers}
        for trace in traces:
            delivered = {indices[number]: places for number, places in deliveries(trace).items() if number in indices}
            self._orders.append(list(delivered))
            self._repeated |= {index for index, places in delivered.items() if len(places) > 1}
        own = self.shards.own
        homes = {number: numbers[own[index]] if index in own else None for number, index in indices.items()}
        return [as_sharded(trace, homes, self.reserved_bytes, self._holds_passes) for trace in traces]

    def start(self) -> None:
        """Agree on the schedule. Every process calls it once, after the first plan."""
        profiles = self._ranks.gather((merge_orders(self._orders), sorted(self._repeated)))
        repeated = {index for _, indices in profiles for index in indices}
        order = merge_orders(order for order, _ in profiles)
        self._schedule = self._schedule_of(index for index in order if index not in repeated)
        self._everything = self._schedule_of(range(len(self.shards.weights)))
        with self._controller.without_refusal(), self._paused():
            self._exchange = Exchange(self._elements.pinned_bytes(self.reserved_bytes), self._ranks.rank)

    # A step

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Around one batch. A process with fewer passes, with none, or with one that failed joins the rounds left."""
        self._rounds_left = self._rounds
        try:
            yield
        except Exception as failure:
            with suppress(RuntimeError):  # The cause may be that the others are gone.
                self._join_rounds(failure)
            raise
        if error := self._join_rounds(None):
            raise error

    @contextmanager
    def round(self) -> Iterator[None]:
        """Around a pass, within a turn."""
        self._begin_round()
        yield
        if error := self._end_round():
            raise error

    def take(self, weight: Tensor, gradient: Tensor) -> bool:
        if (index := self._indices.get(weight)) is None:
            return False
        self._used.add(index)
        self._share.begin_sum(index)
        if self._reduction is None or not self._reduction.accepts(index):
            return False
        self._send(self._reduction, index, gradient)
        return True

    def end_window(self) -> None:
        """Give the optimizer's parameters their gradients. A weight that no process used gets none."""
        with self._controller.managed():
            self.shards.follow_weights()
        for index in self._used & self.shards.own.keys():
            own = self.shards.own[index]
            own.grad = self.sums.get(own)
        self.sums.clear()
        self._used.clear()

    def gather_weights(self) -> None:
        with self._paused():
            for bucket in self._everything.buckets:
                self._share.put_weights(transfer := self._exchange.open(bucket))
                self._exchange.send(transfer, self._share.take_weights, to_owners=False)
            self._exchange.finish()
        torch.autograd.graph.increment_version(self.shards.weights)

    def _schedule_of(self, order: Iterable[int]) -> Schedule:
        itemsizes = [weight.element_size() for weight in self.shards.weights]
        return Schedule(order, self.shards.spans, itemsizes, self._processes, self._lane)

    def _begin_round(self) -> Reduction:
        self._rounds_left -= 1
        self._reduction = Reduction(self._schedule, self._exchange, self._share)
        return self._reduction

    def _join_rounds(self, error: Exception | None) -> Exception | None:
        while self._reduction or self._rounds_left > 0:
            reduction = self._reduction or self._begin_round()
            reduction.error = reduction.error or error
            error = self._end_round()
        return error

    def _end_round(self) -> Exception | None:
        planned, self._reduction, weights = self._reduction, None, self.shards.weights
        assert planned, "a round has begun"
        with self._paused():
            planned.finish()
            own = [_KEPT if w.grad is not None else index in self._used for index, w in enumerate(weights)]
            states = self._ranks.max(own)
            self._used = {index for index, state in enumerate(states) if state}
            kept = [index for index, state in enumerate(states) if state == _KEPT]
            rest = Reduction(self._schedule_of(kept), self._exchange, self._share)
            rest.error = planned.error
            for index in kept:
                gradient, weights[index].grad = weights[index].grad, None
                if gradient is not None and rest.accepts(index):
                    rest.attempt(partial(self._send, rest, index, gradient))
            rest.finish()
        return rest.error

    def _send(self, reduction: Reduction, index: int, gradient: Tensor) -> None:
        reduction.send(index, dense := self._elements.dense(gradient))
        if self.measure:
            with self._elements.resident(dense):
                self.measure(index, dense)
