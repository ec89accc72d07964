"""Refuse a budget: say why, and name one that works."""

import math
from itertools import accumulate, pairwise

from ..planning.simulator import Outcome
from ..residency.trace import Kind, Trace
from ..spec.budget import MIB, Budget, format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.spelling import setting, strategies, worded
from ..strategies.problem import Problem
from .budget import ProcessBudget

_LARGE_FLOOR = 768 * MIB  # more than the libraries take


def refusal(
    budget: Budget, process: ProcessBudget, cause: str, minimum: int, instead: str = "", advice: str = ""
) -> BudgetTooSmall:
    """``cause`` follows "is too small", ``instead`` is another way out, and ``advice`` ends the message."""
    given = setting("budget", str(budget)) + f" ({format_bytes(process.size)} is free)" * (budget == Budget())
    return BudgetTooSmall(
        f"{given} is too small{cause}. Rerun with {setting('budget', format_bytes(minimum, round_up=True))}, "
        f"{instead}or {worded('lower batch_size', 'use smaller batches')}.{advice}",
        minimum,
    )


def no_plan_fits(
    budget: Budget, process: ProcessBudget, problem: Problem, trace: Trace, lowest: Outcome, minimum: int, share: str
) -> BudgetTooSmall:
    """``trace`` and ``lowest`` are of the plan that takes the least memory, and ``share`` is what that comes to."""
    name, parts = problem.options.name, _parts(lowest, process.floor, minimum)
    cause = (
        f" for {strategies(name)}. The minimum is {format_bytes(minimum, round_up=True)}{share}. "
        "At its peak that holds: "
        f"{', '.join(f'{what} {n}MiB' for what, n in parts.items())}. {_largest_unit(trace)}"
    )
    advice = f" {_alternatives(problem, parts['activations and workspace'] * MIB)}"
    if process.floor > max(process.size, _LARGE_FLOOR) and not problem.costs.overlaps:
        advice += " The floor alone passes the budget: if the dataset is held in memory, read it from disk."
    return refusal(budget, process, cause, minimum, "" if name == "auto" else f"use {strategies('auto')}, ", advice)


def on_products(gain: str) -> str:
    """A sentence for the end of a refusal."""
    option = setting("strategy.split_products", True)
    return f" With {option} the logits never exist, {gain}; the result then agrees to rounding."


def _parts(lowest: Outcome, floor: int, minimum: int) -> dict[str, int]:
    """In whole MiB that add up to the minimum as it is printed: each running total is rounded, not each part."""
    kinds = {"weights": Kind.WEIGHT, "gradients": Kind.GRADIENT, "optimizer state": Kind.STATE}
    held = {name: lowest.at_peak[kind] for name, kind in kinds.items()}
    parts = {
        "the floor (Python, PyTorch, data)": floor,
        **held,
        "activations and workspace": lowest.peak_with_workspace - sum(held.values()),
    }
    totals = [0, *(total // MIB for total in accumulate(parts.values())), math.ceil(minimum / MIB)]
    return {name: b - a for name, (a, b) in zip([*parts, "start-up and safety margin"], pairwise(totals), strict=True)}


def _largest_unit(trace: Trace) -> str:
    def working_set(position: int) -> int:
        operator = trace.operators[position]
        return operator.workspace + sum(trace.storages[index].nbytes for index in (*operator.reads, *operator.makes))

    position = max((p for p, op in enumerate(trace.operators) if op.unit >= 0), key=working_set)
    unit = trace.units[trace.operators[position].unit]
    return f"The largest unit, {unit}, needs {format_bytes(working_set(position))} for one operator"


def _alternatives(problem: Problem, activations: int) -> str:
    saving = f"save up to {format_bytes(activations / 2)}"
    halving, bf16 = worded("Twice the microbatches", "Half the batch"), worded("precision=bf16", "autocast to bfloat16")
    if problem.one_pass.is_half:
        return f"{halving} would {saving}, but they change the result slightly."
    return f"{halving}, or {bf16}, would each {saving}, but they change the result slightly."
