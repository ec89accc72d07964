"""Refuse a budget: say why, and name one that works.

A refusal speaks in the unit that has to change: percent where the share is too small, and else MiB. It advises only
what could make the job fit.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..planning.simulator import Outcome
from ..residency.trace import Kind, Operator, Trace
from ..spec.budget import MIB, Budget, format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.spelling import setting, strategies, worded
from ..strategies.problem import Problem
from .budget import ProcessBudget

_LARGE_FLOOR = 768 * MIB  # more than the libraries take
_KINDS = {"weights": Kind.WEIGHT, "gradients": Kind.GRADIENT, "optimizer state": Kind.STATE}


def refusal(
    budget: Budget,
    process: ProcessBudget,
    cause: str,
    minimum: int,
    activations: float = 0,
    advice: str = "",
    other_ways: Sequence[str] = (),
) -> BudgetTooSmall:
    """``cause`` follows "is too small", and ``advice`` ends the message.

    ``activations`` is the part of the minimum that shrinks with the batch.
    """
    given, enough = setting("budget", str(budget)), f"{math.ceil(minimum / MIB)}MiB"
    if budget.size is None and minimum > process.size:  # No other budget would make the machine larger.
        given, ways = f"{given} ({process.size // MIB}MiB is free)", [f"Rerun where {enough} is free", *other_ways]
    else:
        ways = [f"Rerun with {setting('budget', enough)}", *other_ways]
    if activations and minimum - activations <= process.size:
        ways.append(worded("lower batch_size", "use smaller batches"))
    return BudgetTooSmall(f"{given} is too small{cause}. {', or '.join(ways)}.{advice}", minimum)


def no_plan_fits(
    budget: Budget, process: ProcessBudget, problem: Problem, trace: Trace, lowest: Outcome, minimum: int
) -> BudgetTooSmall:
    """``trace`` and ``lowest`` are of the plan that takes the least memory."""
    held = {name: lowest.at_peak[kind] for name, kind in _KINDS.items()}
    activations = lowest.peak_with_workspace - sum(held.values())
    parts = {"the floor (Python, PyTorch, data)": process.floor, **held, "activations and workspace": activations}
    largest = _largest_operator(trace, MIB, "MiB", with_workspace=True)
    cause = (
        f" for {strategies(problem.options.name)}. The minimum is {format_bytes(minimum, round_up=True)}. "
        f"At its peak that holds: {_listed(parts, 'start-up and safety margin', minimum, MIB, 'MiB')}. "
        f"{largest}"
    )
    advice = _on_halving(problem, activations // 2) if minimum - activations // 2 <= process.size else ""
    if process.floor > max(process.size, _LARGE_FLOOR) and not problem.costs.overlaps:
        advice = " The floor alone passes the budget: if the dataset is held in memory, read it from disk."
    return refusal(budget, process, cause, minimum, activations, advice, _other_strategy(problem))


def share_too_small(
    budget: Budget, problem: Problem, trace: Trace, lowest: Outcome, minimum: int, needed: float, given: float
) -> BudgetTooSmall:
    """The share comes to ``given`` bytes, where ``needed`` would do. A smaller batch would shrink both."""
    assert budget.share
    percent = given / budget.share / 100
    least = min(math.ceil(needed / percent), 100)
    held = {name: lowest.at_peak[kind] for name, kind in _KINDS.items()}
    parts = {**held, "activations": lowest.peak - sum(held.values())}
    largest = _largest_operator(trace, percent, "%", with_workspace=False)
    ways = [f"Rerun with {setting('budget', f'{least}%')}", *_other_strategy(problem)]
    return BudgetTooSmall(
        f"{setting('budget', str(budget))} is too small for {strategies(problem.options.name)} (its minimum is, as a "
        f"share, {least}%). At its peak that holds: {_listed(parts, 'safety margin', needed, percent, '%')}. "
        f"{largest}. {', or '.join(ways)}.",
        minimum,
    )


def on_products(gain: str) -> str:
    """A sentence for the end of a refusal."""
    option = setting("strategy.split_products", True)
    return f" With {option} products and convolutions run in tiles, {gain}; the result then agrees to rounding."


def _listed(parts: dict[str, int], rest: str, total: float, unit: float, symbol: str) -> str:
    """In whole units that add up to the total as it is printed: each running sum is rounded, not each part."""
    sums = [0, *(int(running / unit) for running in accumulate(parts.values())), math.ceil(total / unit)]
    return ", ".join(f"{name} {b - a}{symbol}" for name, (a, b) in zip([*parts, rest], pairwise(sums), strict=True))


def _largest_operator(trace: Trace, unit: float, symbol: str, with_workspace: bool) -> str:
    def needed(operator: Operator) -> int:
        return trace.bytes_of(operator) + operator.workspace * with_workspace

    largest = max((operator for operator in trace.operators if operator.unit >= 0), key=needed)
    size, name = f"{math.ceil(needed(largest) / unit)}{symbol}", largest.name.removesuffix(".default")
    return f"The largest unit, {trace.units[largest.unit]}, needs {size} for one operator ({name})"


def _other_strategy(problem: Problem) -> list[str]:
    return [] if problem.options.name == "auto" else [f"use {strategies('auto')}"]


def _on_halving(problem: Problem, saved: int) -> str:
    way = worded("Twice the microbatches", "Half the batch")
    if not problem.one_pass.is_half:
        way += f", or {worded('precision=bf16', 'autocast to bfloat16')},"
    return f" {way} would save up to {math.ceil(saved / MIB)}MiB, and change the result slightly."
