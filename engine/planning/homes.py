"""Choose which of the storages that a plan moves have their copy on the disk, so that the others fit in RAM.

The disk gets what is written least, since writes wear it out: frozen weights first. Among those that are written
equally often, it gets the ones that are read least often, spread evenly over the step to keep it busy.
"""

from collections import defaultdict

import numpy as np

from ..residency.plan import Plan
from ..residency.trace import Kind, Trace
from .profile import Profile

# Its multiples' fractions are spread evenly, however many of them are taken.
_GOLDEN_RATIO = 1.618033988749895


def disk_homes(trace: Trace, plan: Plan, host_bytes: float, passes: int) -> set[int]:
    """``passes`` is how many a step has. Optimizer state is moved only in the last."""
    storages, count, persistent = trace.storages, len(trace.operators), set(trace.persistent)
    moves = defaultdict[int, list[tuple[int, str]]](list, {index: [] for index in plan.absent})
    for position in sorted(plan.actions):
        for action, index in plan.actions[position]:
            if action not in ("drop", "replay"):
                moves[index].append((position, action))

    def life(index: int) -> slice:
        """Of its copy. A recipe may keep a storage past its death, and then it is fetched later."""
        if index in persistent:
            return slice(0, count)
        return slice(moves[index][0][0], min(max(moves[index][-1][0], trace.deaths.get(index, count)) + 1, count))

    def rank(index: int) -> tuple[int, int, bool, float]:
        times = 1 if storages[index].kind is Kind.STATE else passes
        writes = 0 if not trace.writers[index] else 1 if storages[index].kind is Kind.WEIGHT else times
        reads = times * max(sum(action == "spill" for _, action in moves[index]), 1)
        owner = storages[index].owner  # whose number is the same in the traces of all kinds of pass
        # An activation goes first, since it is written in forward, when the disk has little else to do.
        return writes, reads, index in persistent, (index if owner is None else owner) * _GOLDEN_RATIO % 1

    stored, lives = Profile(np.zeros(count, np.int64)), {index: life(index) for index in moves}
    for index, span in lives.items():
        stored.add(span.start, span.stop, storages[index].nbytes)
    excess, chosen = stored.totals - host_bytes, []
    if host_bytes <= 0 or excess.max(initial=0) <= 0:
        return set(moves) if host_bytes <= 0 else set()
    for index in sorted(moves, key=rank):
        if excess[lives[index]].max(initial=0) > 0:
            excess[lives[index]] -= storages[index].nbytes
            chosen.append(index)
    homes = set(chosen)
    for index in reversed(chosen):  # A large one may have made earlier ones needless.
        if excess[lives[index]].max() + storages[index].nbytes <= 0:
            excess[lives[index]] += storages[index].nbytes
            homes.remove(index)
    return homes
