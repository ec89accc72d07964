"""Memory over a step when nothing leaves."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ..residency.trace import PIECE, Trace


def live_bytes(trace: Trace, workspace: bool, without: Collection[int] = ()) -> NDArray[np.int64]:
    """At each operator, the bytes of all live storages, and of the pieces of those in ``without`` that it streams."""
    changes = np.zeros(len(trace.operators) + 1, np.int64)
    persistent = set(trace.persistent)
    for index, storage in enumerate(trace.storages):
        if index not in without:
            changes[0 if index in persistent else trace.writers[index][0]] += storage.nbytes
            changes[trace.deaths.get(index, len(trace.operators) - 1) + 1] -= storage.nbytes
    extra = [
        (operator.workspace if workspace else 0)
        + sum(min(trace.storages[index].nbytes, PIECE) for index in operator.streams if index in without)
        for operator in trace.operators
    ]
    return np.cumsum(changes[:-1]) + np.array(extra, np.int64)
