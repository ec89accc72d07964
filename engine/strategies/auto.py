"""The fastest exact plan that fits: the best that the joint solver's greedy searches find, or else checkpointing.

No candidate depends on the budget, and the fastest of those that fit is taken. So more memory has every plan of less.
A plan that leaves the disk alone wins over any that does not. The longer a step is, the fewer searches it gets.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice, product
from statistics import median

from ..planning.homes import disk_homes
from ..planning.joint import queued, serial
from ..planning.joint.descent import Descent
from ..planning.joint.layout import Layout
from ..planning.joint.moves import Policy
from ..planning.joint.replays import Replays
from ..planning.step import gradient_ready_positions
from ..residency.plan import Plan
from ..residency.trace import Kind, Trace
from ..spec.budget import format_bytes
from . import checkpoint
from .problem import Problem, Room

_LEAVING = ("spill", "drop")
_NAMES = {Kind.WEIGHT: "weights", Kind.STATE: "optimizer state", Kind.GRADIENT: "gradients"}
# What a second of copying is charged while the link is idle, in seconds of the step. It costs nothing if the link
# would have stayed idle, and all of it if a later choice needed the link. That is unknown, so each price is tried.
_TRANSFER_PRICES = (0.1, 1.0, 0.02, 0.05, 0.5)
# Where updating in backward takes the host long, the shares of the gradients' bytes for which it is tried.
_EARLY_SHARES = (0.15, 0.4, 0.7, 0.95)
# The smallest weights, such as biases, are updated together after backward: up to this share, and these bytes.
_LATE_SHARE, _MOST_LATE = 0.01, 2**20
# A schedule's own estimate of its time is this near to the simulator's.
_ESTIMATE_ERROR = 1.003
# A plan for less memory can be faster, if its copies overlap better with kernels. So a search is given up only when
# its last plan is this many times slower than the best.
_SCHEDULING_NOISE = 1.04
# Operators that all searches together may descend over, and that one may schedule and simulate. There is always one
# search, and it tries one plan.
_SEARCHED, _TRIED = 16_000, 40_000
# The same where weights and state cannot do without the disk. The link is mostly idle then, so its price matters less.
_SEARCHED_WITH_DISK = 4_000
# Checkpointing fits almost any room by recomputing on demand. It is given up once that takes as long as the step.
_MOST_RECOMPUTED = 1.0


def plan(problem: Problem, room: Room) -> Plan:
    if room.holds(problem.ordinary):
        return Plan("auto", lines=["Everything fits, so nothing leaves the device."])
    search, costs = _Search(problem, room), problem.costs
    if not costs.overlaps:
        has_idle_core = any(serial.idle_seconds(problem.one_pass, costs))
        search.run((1.0, 0.2) if has_idle_core else (1.0,), queues=False, operators=_SEARCHED)
    if costs.overlaps and _persistent_bytes(problem.step) > room.nbytes + costs.host_bytes:
        search.run(sorted(_TRANSFER_PRICES), queues=True, operators=_SEARCHED_WITH_DISK)
    elif costs.overlaps or (search.best is None and costs.host_bytes < problem.ordinary.peak):
        search.run(_TRANSFER_PRICES, queues=True, operators=_SEARCHED)
    search.try_checkpointing()
    best = search.best or _by_transfers(problem, room)
    is_own = best.strategy == "auto"
    best.lines = _explain(problem, best) if is_own else [f"The plan of strategy={best.strategy} is the fastest here."]
    return best


def leanest(problem: Problem) -> Plan:
    return _by_transfers(problem, Room(0, counts_workspace=True))


def _by_transfers(problem: Problem, room: Room) -> Plan:
    """A plan for the room, or else for the least that will do. It has no replay, which takes memory of its own."""
    early = frozenset(problem.early)
    descent = _descent(problem, early, Replays(problem.step, problem.costs), Policy(), room.counts_workspace)
    level = descent.go_to(max(descent.layout.least_bytes(), int(room.nbytes)))
    return _schedule(problem, descent, level, early)[0]


class _Search:
    def __init__(self, problem: Problem, room: Room) -> None:
        self._problem, self._room, self._count = problem, room, len(problem.one_pass.operators)
        self.best: Plan | None = None
        # Of the best plan: whether it needs the disk, and the seconds of its step; and of that step's last pass.
        self._score = self._last_pass = (True, math.inf)

    def run(self, prices: Sequence[float], queues: bool, operators: int) -> None:
        problem, cap, replays = self._problem, _recompute_cap(self._problem.one_pass), {}
        searches = islice(product(_early_sets(problem), prices), max(operators // self._count, 1))
        for early, price in searches:
            if early not in replays:  # One at a time, since each takes as much memory as the trace.
                problem.forget_steps(but=early)
                replays = {early: Replays(problem.step_with(early), problem.costs)}
            # The CPU queues its copies only when no plan was found that does without the disk.
            policy = Policy(price, cap, queues, spares_disk=problem.costs.overlaps or not queues)
            self._descend(_descent(problem, early, replays[early], policy, self._room.counts_workspace), early, queues)

    def try_checkpointing(self) -> None:
        trace, plan = self._problem.step, checkpoint.leanest(self._problem)
        dropped = {trace.writers[index][0] for index in plan.named}
        least = trace.seconds + sum(trace.operators[position].seconds for position in dropped)
        if _persistent_bytes(trace) <= self._room.nbytes and (False, least) < self._last_pass:
            plan.max_recompute = _MOST_RECOMPUTED
            self._offer(plan)
            plan.max_recompute = math.inf  # A real step is never stopped for it.

    def _descend(self, descent: Descent, early: frozenset[int], queues: bool) -> None:
        """Try each level that fits, until no lower one can beat the best plan."""
        if descent.layout.least_bytes() > self._room.nbytes:
            return
        tries = max(_TRIED // self._count, 1)
        for level in descent.levels():
            if (needs_disk := descent.needs_disk) and not queues:
                return
            if level > self._room.nbytes:
                continue
            if (needs_disk, least := descent.least_seconds()) >= self._last_pass:
                return
            plan, estimate = _schedule(self._problem, descent, level, early)
            if (needs_disk, max(estimate, least) / _ESTIMATE_ERROR) < self._last_pass:
                self._offer(plan)
                tries -= 2
            if (tries := tries - 1) <= 0 or (needs_disk, estimate / _SCHEDULING_NOISE) >= self._last_pass:
                return

    def _offer(self, plan: Plan) -> None:
        outcome = self._problem.simulate(self._room.bound(plan))
        score = outcome.disk_bytes > 0, self._problem.step_seconds(plan, outcome)
        if self._room.holds(outcome) and score < self._score:
            self.best, self._score, self._last_pass = plan, score, (score[0], outcome.seconds)


def _persistent_bytes(trace: Trace) -> int:
    return sum(trace.storages[index].nbytes for index in trace.persistent)


def _descent(problem: Problem, early: frozenset[int], replays: Replays, policy: Policy, workspace: bool) -> Descent:
    costs = problem.costs
    fetches_state = (costs.overlaps or policy.queues) and not (
        problem.options.step_on_host or problem.shape.update_bytes
    )
    layout = Layout(problem.step_with(early), costs, replays, workspace, fetches_state, problem.shape.passes)
    return Descent(layout, policy)


def _early_sets(problem: Problem) -> list[frozenset[int]]:
    """Updating a weight in backward frees its gradient, and costs a call of its own: so the largest go first.

    The first set is the one that needs the least memory.
    """
    parameters, ready_at, costs = problem.one_pass.parameters, gradient_ready_positions(problem.one_pass), problem.costs
    ranked = sorted(problem.early, key=lambda index: (-parameters[index].nbytes, ready_at.get(index, [0])[0]))
    if costs.overlaps:
        return [frozenset(ranked)]
    total = sum(parameters[index].nbytes for index in ranked)
    left_late = min(_LATE_SHARE * total, _MOST_LATE)
    while ranked and (left_late := left_late - parameters[ranked[-1]].nbytes) >= 0:
        ranked.pop()
    if len(ranked) * costs.host.piece < 0.01 * problem.ordinary.seconds:
        return [frozenset(ranked)]
    taken, counts = 0, {0, len(ranked)}
    for count, index in enumerate(ranked, 1):
        before, taken = taken, taken + parameters[index].nbytes
        counts.update(count for share in _EARLY_SHARES if before < share * total <= taken)
    return [frozenset(ranked[:count]) for count in sorted(counts, key=lambda count: (count < len(ranked), count))]


def _recompute_cap(trace: Trace) -> float:
    """Replays may bring back about a unit's activations at once, or a few units' where those are thin."""
    saved: Counter[int] = Counter()
    operators = trace.operators
    for storage, touches in zip(trace.storages, trace.touches, strict=True):
        if (
            storage.kind is Kind.ACTIVATION
            and touches
            and operators[touches[0]].backward < operators[touches[-1]].backward
        ):
            saved[operators[touches[0]].unit] += storage.nbytes
    if not saved:
        return 0.0
    return max(1.25 * median(saved.values()), 0.25 * saved.total() / math.sqrt(len(saved)))


def _schedule(problem: Problem, descent: Descent, level: int, early: frozenset[int]) -> tuple[Plan, float]:
    """The plan of a descent's layout, and a time that it will not beat by much."""
    layout, costs = descent.layout, problem.costs
    result = Plan("auto", early, recorded=set(layout.recorded), packs_masks=layout.replays.packs_masks)
    if descent.needs_disk:
        serial.schedule(layout, level, draft := Plan("auto"))  # It shows what is moved, and how often.
        result.on_disk = disk_homes(layout.trace, draft, costs.host_bytes, problem.shape.passes)
    elif not costs.overlaps:
        serial.schedule(layout, level, result)
        return result, 0.0
    return result, queued.schedule(layout, level, descent.seconds, descent.waits, result)


def _explain(problem: Problem, result: Plan) -> list[str]:
    storages = problem.trace_of(result).storages
    ways = {(index, action) for actions in result.actions.values() for action, index in actions if action in _LEAVING}
    moved: Counter[tuple[str, str]] = Counter()
    for index, action in ways | {(index, "spill") for index in result.absent}:
        where = "the disk" if index in result.on_disk else "RAM" if problem.costs.overlaps else "the page cache"
        how = "recomputed in backward" if action == "drop" else f"moved to {where} between uses"
        moved[_NAMES.get(storages[index].kind, "activations"), how] += storages[index].nbytes
    lines = []
    if result.early == frozenset(problem.early) and result.early:
        lines.append("Each weight is updated during backward, which frees its gradient.")
    elif result.early:
        lines.append(
            f"The {len(result.early)} largest weights are updated during backward, which frees their gradients."
        )
    return lines + [f"{format_bytes(nbytes)} of {what}: {how}." for (what, how), nbytes in sorted(moved.items())]
