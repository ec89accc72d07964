"""Bytes at each operator of a step, where a change to a range of operators costs the same however long it is."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


class Profile:
    def __init__(self, totals: Integers) -> None:
        self._changes, self._count = np.diff(totals, prepend=0, append=0), len(totals)

    @property
    def totals(self) -> Integers:
        return np.cumsum(self._changes[:-1])

    def add(self, start: int, stop: int, nbytes: int) -> None:
        """A range that runs past the step's end goes on at its start."""
        self._changes[start] += nbytes
        if stop > self._count:
            self._changes[0] += nbytes
            stop -= self._count
        self._changes[stop] -= nbytes


def highest_in(totals: Floats | Integers, starts: Integers, stops: Integers) -> Floats:
    """The maximum over each of many ranges, as that of two overlapping ones whose length is a power of two."""
    highest, windows = np.zeros(len(starts)), np.concatenate([totals, totals])
    powers = np.log2(stops - starts).astype(np.int64)
    for power in range(powers.max(initial=-1) + 1):
        rows, width = np.flatnonzero(powers == power), 2**power
        highest[rows] = np.maximum(windows[starts[rows]], windows[stops[rows] - width])
        windows = np.maximum(windows[:-width], windows[width:])
    return highest
