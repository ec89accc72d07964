"""A layout's actions on the CPU, where a transfer takes the host's own time unless a core is idle."""

import numpy as np

from ...residency.plan import Plan
from ...residency.trace import Kind, Trace
from ..costs import Costs
from .layout import Gap, Layout, Way

# Other programs may have taken the page cache, so reloads start early enough for a disk of this speed.
_SLOWEST_UPLOAD = 1e9
# How long OpenMP's threads spin, when they have no work, before they give up their cores.
_SPIN_SECONDS = 0.008
# Starting a smaller copy ahead costs about what it saves.
_WORTH_STARTING_AHEAD = 2**20


def idle_seconds(trace: Trace, costs: Costs) -> list[float]:
    """At each operator, how long a core is free to write to the slow tier."""
    if costs.spare_core:
        return [operator.seconds for operator in trace.operators]
    return [max(operator.seconds - _SPIN_SECONDS, 0) * operator.takes_one_core for operator in trace.operators]


def schedule(layout: Layout, level: int, plan: Plan) -> None:
    free, count = level - layout.memory, layout.count
    leaves = _write_behind(layout, free, plan)
    elapsed = np.cumsum([0.0, *(operator.seconds for operator in layout.trace.operators)])
    for gap in sorted(layout.chosen, key=lambda gap: gap.stop % count):
        is_home = gap.stop >= count and (gap.returns or not gap.start)
        if is_home:
            plan.absent.add(gap.storage)
        if gap.start:
            plan.add(leaves.get(gap, gap.start), "drop" if gap.way is Way.REPLAY else "spill", gap.storage)
        if gap.returns and gap.way is Way.TRANSFER and gap.nbytes >= _WORTH_STARTING_AHEAD:
            back, lead = gap.stop % count, 1.5 * gap.nbytes / min(layout.costs.upload, _SLOWEST_UPLOAD)
            wanted = int(np.searchsorted(elapsed, elapsed[back] - lead, side="right")) - 1
            after = (position + 1 for position in gap.streams if position < back)
            earliest = max(wanted, 0 if is_home else leaves.get(gap, gap.start) + 1, *after)
            full = np.flatnonzero(free[earliest:back] < gap.nbytes)
            if (start := earliest + (int(full[-1]) + 1 if len(full) else 0)) < back:
                free[start:back] -= gap.nbytes
                plan.add(start, "fetch", gap.storage)
    for position, indices in layout.staged.items():
        for index in indices:
            plan.add(position, "replay", index)


def _write_behind(layout: Layout, free: np.ndarray, plan: Plan) -> dict[Gap, int]:
    """Keep an activation a little longer, where an idle core can write it out meanwhile. Returns where each leaves.

    The write does not start before the last use: until then an extension may still be filling the storage, unseen.
    """
    before, taken, leaves = np.cumsum([0.0, *idle_seconds(layout.trace, layout.costs)]), 0.0, {}
    for gap in sorted(layout.chosen, key=lambda gap: gap.start):
        is_activation = layout.trace.storages[gap.storage].kind is Kind.ACTIVATION
        if not (gap.downloads and gap.returns and gap.nbytes >= _WORTH_STARTING_AHEAD and is_activation):
            continue
        begin = max(taken, before[gap.start])
        end = begin + layout.costs.download_seconds(gap.nbytes)
        leave = int(np.searchsorted(before, end))
        if leave < gap.stop and free[gap.start : leave].min(initial=gap.nbytes) >= gap.nbytes:
            free[gap.start : leave] -= gap.nbytes
            plan.add(int(np.searchsorted(before, begin, side="right")) - 1, "save", gap.storage)
            leaves[gap], taken = leave, end
    return leaves
