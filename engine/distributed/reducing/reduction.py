"""One walk through a schedule, which sends a pass's gradients as they arrive.

Invariant: every bucket is sent once and in order, whatever arrives here and whatever fails, or the other processes
would wait for ever. Zeros stand in for a gradient that has not come when a later bucket's has.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...spec.errors import TightfitError
from .exchange import Exchange, Transfer
from .packer import Packer
from .schedule import Schedule


class Reduction:
    def __init__(self, schedule: Schedule, exchange: Exchange, packer: Packer) -> None:
        self.schedule, self._exchange, self._packer = schedule, exchange, packer
        self._position = 0  # of the next bucket to send
        self._open: Transfer | None = None
        self._sent: set[int] = set()
        self.error: Exception | None = None  # the first, after which the buckets go out as they are

    def accepts(self, weight: int) -> bool:
        places = self.schedule.places.get(weight)
        return places is not None and places.start >= self._position and weight not in self._sent

    def send(self, weight: int, gradient: Tensor) -> None:
        self._sent.add(weight)
        places = self.schedule.places[weight]
        for place in places:
            self._send_until(place)
            self.attempt(partial(self._packer.put_gradient, self._current(), weight, gradient))
        if self._sent.issuperset(self.schedule.buckets[places[-1]].pieces):
            self._send_until(places.stop)

    def finish(self) -> None:
        self._send_until(len(self.schedule.buckets))
        self._exchange.finish()

    def attempt(self, work: Callable[[], None]) -> None:
        """For what may find the budget or the disk too small."""
        if self.error is None:
            try:
                work()
            except TightfitError as error:
                self.error = error

    def _current(self) -> Transfer:
        self._open = self._open or self._exchange.open(self.schedule.buckets[self._position])
        return self._open

    def _send_until(self, place: int) -> None:
        while self._position < place:
            transfer = self._current()
            for weight in transfer.bucket.pieces.keys() - self._sent:
                self._packer.put_zeros(transfer, weight)
            self._packer.start(transfer)
            self._exchange.track(transfer, self._on_arrival)
            self._open, self._position = None, self._position + 1

    def _on_arrival(self, transfer: Transfer) -> None:
        self.attempt(partial(self._packer.add_gradients, transfer))
