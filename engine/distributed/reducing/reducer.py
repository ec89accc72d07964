"""Reduce gradients across the processes while backward runs.

A *round* reduces one pass on every process. A gradient that the schedule does not expect, because it comes late, twice
or from a weight that no traced pass used, stays in ``.grad`` and is sent at the round's end.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

from torch import Tensor

from ...control.controller import Controller
from ...planning.step import gradient_ready_positions
from ...residency.trace import Trace
from ...runtime.gradients import Gradients
from ...runtime.runtime import Runtime
from ..ranks import Ranks
from .elements import Elements
from .exchange import Exchange
from .packer import Packer
from .reduction import Reduction
from .schedule import Schedule, merge_orders

# What the processes tell each other of a weight: 0 if unused, 1 if used, or that a gradient of it is still to be sent.
_KEPT = 2


class BucketReducer(ABC):
    # Known from ``divide`` on.
    reserved_bytes: int  # for the buckets
    _weights: Sequence[Tensor]
    _own: Mapping[int, Tensor]  # the optimizer's parameter, for each weight of which this process keeps a sum
    _packer: Packer

    def __init__(self, controller: Controller, ranks: Ranks, holds_passes: bool) -> None:
        """With ``holds_passes``, only a batch's last pass can be a round, and the others add up in ``.grad``."""
        self._controller, self._ranks, self._holds_passes = controller, ranks, holds_passes
        self.sums: dict[Tensor, Tensor] = {}  # the step's gradient so far, by the optimizer's parameter
        self._indices: dict[Tensor, int] = {}
        self._orders: list[Counter[int]] = []  # of each known pass: the weights as they arrived, and how often
        self._is_order_guessed = False
        self._used: set[int] = set()  # in this step: here so far, and anywhere up to the last round
        self._waiting: dict[int, Tensor] = {}  # gradients that were taken and are not in a bucket yet
        self._reduction: Reduction | None = None
        self._rounds_left = 0

    # Planning

    @abstractmethod
    def divide(self) -> None: ...

    def adapt(self, traces: Sequence[Trace], runtime: Runtime, gradients: Gradients) -> list[Trace]:
        self._paused, self._elements = runtime.interceptor.paused, Elements(runtime.storages, gradients)
        self._indices = {weight: index for index, weight in enumerate(self._weights)}
        with self._paused():
            self._packer = self._new_packer(gradients)
        indices = {n: self._indices[weight] for n, weight in enumerate(gradients.weights) if weight in self._indices}
        for trace in traces if not self._is_order_guessed else ():
            self._orders.append(
                Counter({indices[n]: len(at) for n, at in gradient_ready_positions(trace).items() if n in indices})
            )
        return [self._as_reduced(trace, gradients) for trace in traces]

    def start(self) -> None:
        """Every process calls it once, before the first step."""
        self._is_order_guessed = not self._agree_on_schedule()
        with self._controller.without_refusal(), self._paused():
            self._exchange = Exchange(self._elements.pinned_bytes(self.reserved_bytes))

    def _agree_on_schedule(self) -> bool:
        """Says whether any pass is known. If not, gradients are expected in the reverse order of the weights."""
        own = merge_orders(map(list, self._orders)), [i for order in self._orders for i in order if order[i] > 1]
        orders, repeats = zip(*self._ranks.gather(own), strict=True)
        order, repeated = merge_orders(orders), set().union(*repeats)
        expected = order or reversed(range(len(self._weights)))
        self._schedule = self._schedule_of(index for index in expected if index not in repeated)
        self._orders = [Counter()]
        return bool(order)

    @abstractmethod
    def _new_packer(self, gradients: Gradients) -> Packer: ...

    @abstractmethod
    def _as_reduced(self, trace: Trace, gradients: Gradients) -> Trace: ...

    @abstractmethod
    def _schedule_of(self, order: Iterable[int]) -> Schedule: ...

    # A step

    @contextmanager
    def turn(self, is_last: bool) -> Iterator[None]:
        """Around one batch. A process with fewer passes, with none, or with one that failed joins the rounds left."""
        self._rounds_left = self._rounds_in_turn(is_last)
        try:
            yield
        except Exception as failure:
            with suppress(RuntimeError):  # The cause may be that the others are gone.
                self._join_rounds(failure)
            raise
        if error := self._join_rounds(None):
            raise error

    @contextmanager
    def around_pass(self, is_last: bool) -> Iterator[None]:
        """Within a turn, of which it may be the last pass."""
        if self._rounds_left > 0 and (is_last or not self._holds_passes):
            self._begin_round()
        yield
        if self._reduction and (error := self._end_round()):
            raise error

    def take(self, weight: Tensor, gradient: Tensor) -> bool:
        if (index := self._indices.get(weight)) is None or self._reduction is None:
            return False
        if self._is_order_guessed:
            self._orders[-1][index] += 1
        self._used.add(index)
        return self._take(self._reduction, index, gradient)

    def end_window(self) -> None:
        """Give the optimizer's parameters their gradients. A weight that no process used gets none."""
        for index in self._used & self._own.keys():
            self._own[index].grad = self.sums.get(self._own[index])
        self.sums.clear()
        self._used.clear()

    def updating(self) -> AbstractContextManager[None]:
        """Around the optimizer's step."""
        return nullcontext()

    @abstractmethod
    def _rounds_in_turn(self, is_last: bool) -> int: ...

    @abstractmethod
    def _take(self, reduction: Reduction, index: int, gradient: Tensor) -> bool: ...

    def _send(self, reduction: Reduction, index: int, gradient: Tensor) -> None:
        reduction.send(index, self._elements.dense(gradient))

    def _begin_round(self) -> Reduction:
        self._rounds_left -= 1
        self._reduction = Reduction(self._schedule, self._exchange, self._packer)
        return self._reduction

    def _join_rounds(self, error: Exception | None) -> Exception | None:
        while self._reduction or self._rounds_left > 0:
            reduction = self._reduction or self._begin_round()
            reduction.error = reduction.error or error
            error = self._end_round()
        return error

    def _end_round(self) -> Exception | None:
        planned, self._reduction = self._reduction, None
        assert planned, "a round has begun"
        with self._paused():
            self._finish(planned)
            own = [_KEPT if w.grad is not None else index in self._used for index, w in enumerate(self._weights)]
            states = self._ranks.max(own)
            self._used = {index for index, state in enumerate(states) if state}
            kept = [index for index, state in enumerate(states) if state == _KEPT]
            rest = Reduction(self._schedule_of(kept), self._exchange, self._packer)
            rest.error = planned.error
            self._finish(rest)
            for index in kept:
                self._weights[index].grad = None  # An empty weight has no place in a bucket.
        if self._is_order_guessed:  # The first round has shown the order.
            self._is_order_guessed = False
            self._agree_on_schedule()
        return rest.error

    def _finish(self, reduction: Reduction) -> None:
        """Send what waits, and whatever in ``.grad`` still has its place."""
        for index in filter(reduction.accepts, reduction.schedule.places):
            weight, gradient = self._weights[index], self._waiting.pop(index, None)
            if gradient is None:
                gradient, weight.grad = weight.grad, None
            if gradient is not None:
                self._used.add(index)
                reduction.attempt(partial(self._send, reduction, index, gradient))
        reduction.finish()
