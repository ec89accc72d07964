"""Shard a dataset's batches into windows, one per optimizer step, and in turn among data-parallel replicas.

A window never spans two epochs, so an epoch's last one may be short, and a replica may have no batch in it.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ..spec.budget import MIB
from .batch import Batch
from .loading import Reader


class Position(NamedTuple):
    """The next batch to read."""

    epoch: int = 0
    batch: int = 0


@dataclass
class Window:
    end: Position
    samples: int  # on all replicas
    batches: int  # on all replicas
    own: int  # batches on this replica
    unread: Iterator[Batch]
    ready: deque[Batch] = field(default_factory=deque)

    def read_ahead(self, limit: int = 4 * MIB) -> list[Batch]:
        """This replica's batches, from the first until they take ``limit`` bytes. Call it before ``take``."""
        size = sum(batch.nbytes for batch in self.ready)
        while len(self.ready) < self.own and size < limit:
            self.ready.append(next(self.unread))
            size += self.ready[-1].nbytes
        return list(self.ready)

    def take(self) -> Batch:
        return self.ready.popleft() if self.ready else next(self.unread)


@dataclass(frozen=True)
class Shard:
    accumulate: int = 1
    replica: int = 0
    replicas: int = 1

    @property
    def width(self) -> int:
        return self.accumulate * self.replicas


class BatchIterator:
    """The windows from a position on, over endless epochs or up to ``epochs``."""

    def __init__(self, reader: Reader, shard: Shard, workers: int, start: Position, epochs: int | None = None) -> None:
        self._reader, self._shard = reader, shard
        self._peeked: deque[Window] = deque()
        self._batches: Any = None
        streamed = isinstance(reader.dataset, IterableDataset)
        self._windows: Any = self._streamed(start, epochs) if streamed else self._indexed(start, epochs, workers)

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> Window:
        return self._peeked.popleft() if self._peeked else next(self._windows)

    def peek(self, windows: int, limit: int = 16 * MIB) -> list[Batch]:
        """This replica's batches of the first windows, until they take ``limit`` bytes. They are still to come."""
        batches: list[Batch] = []
        for window in itertools.islice(self._windows, windows):
            self._peeked.append(window)
            batches += window.read_ahead(limit - sum(batch.nbytes for batch in batches))
            if len(window.ready) < window.own:
                break
        return batches

    def close(self) -> None:
        self._windows.close()
        if self._batches is not None:
            self._batches.close()

    def _spans(self, start: Position, epochs: int | None) -> Iterator[tuple[int, range]]:
        count, width = batch_count(self._reader), self._shard.width
        for epoch in _epochs(start, epochs) if count else ():
            for first in range(start.batch if epoch == start.epoch else 0, count, width):
                yield epoch, range(first, min(first + width, count))

    def _indexed(self, start: Position, epochs: int | None, workers: int) -> Iterator[Window]:
        size, batch_size = len(self._reader.dataset), self._reader.batch_size
        own = slice(self._shard.replica, None, self._shard.replicas)
        places = ((epoch, index) for epoch, span in self._spans(start, epochs) for index in span[own])
        self._batches = self._reader.read(places, workers)
        for epoch, span in self._spans(start, epochs):
            stop = min(span.stop * batch_size, size)
            end = Position(epoch + 1, 0) if stop == size else Position(epoch, span.stop)
            yield Window(end, stop - span.start * batch_size, len(span), len(span[own]), self._batches)

    def _streamed(self, start: Position, epochs: int | None) -> Iterator[Window]:
        """Every replica reads the whole stream and keeps its own batches."""
        for epoch in _epochs(start, epochs):
            skipped = start.batch if epoch == start.epoch else 0
            stream = itertools.islice(enumerate(self._reader.stream(epoch)), skipped, None)
            following = next(stream, None)
            if following is None and not skipped:
                return
            while following is not None:
                span = [following, *itertools.islice(stream, self._shard.width - 1)]
                following = next(stream, None)
                end = Position(epoch + 1, 0) if following is None else Position(epoch, following[0])
                mine = span[self._shard.replica :: self._shard.replicas]
                own = [self._reader.collate(items, epoch, index) for index, items in mine]
                yield Window(end, sum(len(items) for _, items in span), len(span), len(own), iter(()), deque(own))


def batch_count(reader: Reader) -> int:
    """Batches in one epoch. A stream without a length is read through to find out."""
    if hasattr(reader.dataset, "__len__"):
        return -(-len(reader.dataset) // reader.batch_size)
    return sum(1 for _ in reader.stream(0))


def _epochs(start: Position, epochs: int | None) -> Iterable[int]:
    return itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs)
