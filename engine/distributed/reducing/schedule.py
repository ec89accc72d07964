"""Pack weights into buckets, in the order in which their gradients become ready.

A bucket has a lane for each owner, with its elements: one lane in all, unless the job is sharded. Every process has the
same schedule and sends every bucket of it, so that the collectives match whatever its own backward does.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A piece starts on a multiple of this many bytes, so that it can be viewed as any type.
ALIGNMENT = 16


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Span(NamedTuple):
    """A range of a weight's elements, in the order in which they lie in memory."""

    owner: int
    start: int
    stop: int


class Piece(NamedTuple):
    weight: int
    span: Span
    offset: int  # bytes from the start of its owner's lane

    def nbytes(self, itemsize: int) -> int:
        return (self.span.stop - self.span.start) * itemsize


@dataclass
class Bucket:
    lanes: list[int]  # bytes, by owner
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # by weight


class Schedule:
    def __init__(
        self,
        groups: Iterable[Iterable[int]],
        spans: Sequence[list[Span]],
        itemsizes: Sequence[int],
        owners: int,
        lane: int,
    ) -> None:
        """No two groups of weights share a bucket. No lane is longer than ``lane`` bytes, a multiple of ALIGNMENT."""
        self.buckets: list[Bucket] = []
        self.places: dict[int, range] = {}  # of the buckets that hold each weight
        for group in groups:
            bucket = None
            for weight in group:
                left, first = [span for span in spans[weight] if span.stop > span.start], None
                while left:
                    if bucket is None or any(bucket.lanes[span.owner] == lane for span in left):
                        self.buckets.append(bucket := Bucket([0] * owners))
                    first = len(self.buckets) - 1 if first is None else first
                    left = _fill(bucket, weight, left, itemsizes[weight], lane)
                    self.places[weight] = range(first, len(self.buckets))


def _fill(bucket: Bucket, weight: int, spans: list[Span], itemsize: int, lane: int) -> list[Span]:
    """Returns what did not fit."""
    left = []
    for span in spans:
        offset = bucket.lanes[span.owner]
        stop = min(span.stop, span.start + (lane - offset) // itemsize)
        bucket.pieces.setdefault(weight, []).append(Piece(weight, span._replace(stop=stop), offset))
        bucket.lanes[span.owner] += aligned((stop - span.start) * itemsize)
        if stop < span.stop:
            left.append(span._replace(start=stop))
    return left


def merge_orders(orders: Iterable[Sequence[int]]) -> list[int]:
    """One order for passes that used different weights. A weight that is new goes behind the one that it followed."""
    merged: list[int] = []
    for order in orders:
        known = set(merged)
        behind: dict[int | None, list[int]] = {}
        last = None
        for weight in order:
            if weight in known:
                last = weight
            else:
                behind.setdefault(last, []).append(weight)
        merged = behind.get(None, []) + [each for weight in merged for each in (weight, *behind.get(weight, ()))]
    return merged
