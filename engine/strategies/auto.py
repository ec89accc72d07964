"""The fastest exact plan that fits: the best that the joint solver's greedy searches find, or else checkpointing.

No candidate depends on the budget, and the fastest of those that fit is taken. So more memory has every plan of less.
"""

import math
from collections import Counter
from heapq import heappop, heappush
from statistics import median

from ..planning.joint import queued, serial
from ..planning.joint.descent import Descent, Policy
from ..planning.joint.layout import Layout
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
_TRANSFER_PRICES = (0.02, 0.05, 0.1, 0.5, 1.0)
# Where updating in backward takes the host long, the shares of the gradients' bytes for which it is tried.
_EARLY_SHARES = (0.15, 0.4, 0.7, 0.95)
# The smallest weights, such as biases, are updated together after backward: up to this share, and these bytes.
_LATE_SHARE, _MOST_LATE = 0.01, 2**20
# A schedule's own estimate of its time is this near to the simulator's.
_ESTIMATE_ERROR = 1.003
# A plan for less memory can be faster, if its copies overlap better with kernels. So a search is given up only when
# its last plan is this many times slower than the best.
_SCHEDULING_NOISE = 1.04


def plan(problem: Problem, room: Room) -> Plan:
    if room.holds(problem.ordinary):
        return Plan("auto", lines=["Everything fits, so nothing leaves the device."])
    search, (lowest, level) = _Search(problem, room), _lowest(problem, room.counts_workspace)
    if level <= room.nbytes:
        search.offer(checkpoint.leanest(problem))
        for early in _early_sets(problem):  # One at a time, since a deep model's descents take much memory.
            search.descend(early)
            problem.forget_steps()
        search.offer(lowest)
    best = search.best or lowest
    is_own = best.strategy == "auto"
    best.lines = _explain(problem, best) if is_own else [f"The plan of strategy={best.strategy} is the fastest here."]
    return best


def leanest(problem: Problem) -> Plan:
    return _lowest(problem, workspace=True)[0]


def _lowest(problem: Problem, workspace: bool) -> tuple[Plan, int]:
    early = frozenset(problem.early)
    descent = _descent(problem, early, Replays(problem.step, problem.costs), Policy(), workspace)
    descent.layout.choose_everything()
    level = int(descent.layout.memory.max())
    descent.prune(level, descent.layout.memory.astype(float))
    return _schedule(descent, level, early)[0], level


class _Search:
    def __init__(self, problem: Problem, room: Room) -> None:
        self._problem, self._room, self._policies = problem, room, _policies(problem)
        self.best: Plan | None = None
        self._best_seconds = self._last_pass_seconds = math.inf

    def offer(self, plan: Plan) -> None:
        outcome = self._problem.simulate(self._room.bound(plan))
        if self._room.holds(outcome) and (seconds := self._problem.step_seconds(plan, outcome)) < self._best_seconds:
            self.best, self._best_seconds, self._last_pass_seconds = plan, seconds, outcome.seconds

    def descend(self, early: frozenset[int]) -> None:
        """Always take the most promising descent to its next memory level, until none can beat the best plan."""
        problem, workspace = self._problem, self._room.counts_workspace
        replays = Replays(problem.step_with(early), problem.costs)
        descents = [_descent(problem, early, replays, policy, workspace) for policy in self._policies]
        levels = [descent.levels() for descent in descents]
        queue = [(0.0, number, math.inf) for number in range(len(descents))]
        while queue and queue[0][0] < self._last_pass_seconds:
            bound, number, level = heappop(queue)
            descent = descents[number]
            if level <= self._room.nbytes:
                plan, estimate = _schedule(descent, int(level), early)
                if estimate < _ESTIMATE_ERROR * self._last_pass_seconds:
                    self.offer(plan)
                bound = max(bound, estimate / _SCHEDULING_NOISE)
            if (lower := next(levels[number], None)) is not None:
                heappush(queue, (max(bound, descent.least_seconds()), number, lower))


def _policies(problem: Problem) -> list[Policy]:
    costs, cap = problem.costs, _recompute_cap(problem.one_pass)
    if costs.overlaps:
        return [Policy(price, cap) for price in _TRANSFER_PRICES]
    has_idle_core = any(serial.idle_seconds(problem.one_pass, costs))
    return [Policy(1.0, cap), *[Policy(0.2, cap)] * has_idle_core]


def _descent(problem: Problem, early: frozenset[int], replays: Replays, policy: Policy, workspace: bool) -> Descent:
    costs = problem.costs
    fetches_state = costs.overlaps and not (problem.options.step_on_host or problem.shape.update_bytes)
    layout = Layout(problem.step_with(early), costs, replays, workspace, fetches_state, problem.shape.passes)
    return Descent(layout, policy)


def _early_sets(problem: Problem) -> list[frozenset[int]]:
    """Updating a weight in backward frees its gradient, and costs a call of its own: so the largest go first."""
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
    return [frozenset(ranked[:count]) for count in sorted(counts)]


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


def _schedule(descent: Descent, level: int, early: frozenset[int]) -> tuple[Plan, float]:
    """The plan of a descent's layout, and a time that it will not beat by much."""
    layout = descent.layout
    result = Plan("auto", early, recorded=set(layout.recorded), packs_masks=layout.replays.packs_masks)
    if not layout.costs.overlaps:
        serial.schedule(layout, level, result)
        return result, 0.0
    return result, queued.schedule(layout, level, descent.seconds, descent.waits, result)


def _explain(problem: Problem, result: Plan) -> list[str]:
    storages = problem.trace_of(result).storages
    ways = {index: action for actions in result.actions.values() for action, index in actions if action in _LEAVING}
    moved: Counter[tuple[str, str]] = Counter()
    for index, action in (ways | dict.fromkeys(result.absent, "spill")).items():
        moved[_NAMES.get(storages[index].kind, "activations"), action] += storages[index].nbytes
    lines = []
    if result.early == frozenset(problem.early) and result.early:
        lines.append("Each weight is updated during backward, which frees its gradient.")
    elif result.early:
        lines.append(
            f"The {len(result.early)} largest weights are updated during backward, which frees their gradients."
        )
    for (what, action), nbytes in sorted(moved.items()):
        how = "recomputed in backward" if action == "drop" else "kept on the slow tier between uses"
        lines.append(f"{format_bytes(nbytes)} of {what}: {how}.")
    return lines
