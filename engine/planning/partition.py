"""Cut a row of costs into contiguous blocks, so that the heaviest block is as light as it can be.

All arithmetic is on integers, so that rounding never decides a cut and every process finds the same one.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate


def partition(costs: Sequence[float], parts: int) -> list[int]:
    """Return the lengths of ``parts`` non-empty blocks whose largest sum is the smallest possible.

    Ties go to the most even sums, then to the most even lengths, then to longer blocks first.
    """
    if parts < 1:
        raise ValueError(f"the number of parts must be at least 1, not {parts}")
    if len(costs) < parts:
        raise ValueError(f"cannot cut {len(costs)} costs into {parts} non-empty parts")
    if not all(math.isfinite(cost) and cost >= 0 for cost in costs):
        raise ValueError("costs must be finite and not negative")
    sums = [0, *accumulate(_as_integers(costs))]
    return _most_even(sums, parts, _smallest_limit(sums, parts))


def _as_integers(costs: Sequence[float]) -> list[int]:
    exact = [Fraction(cost if isinstance(cost, int) else float(cost)) for cost in costs]
    scale = math.lcm(*(cost.denominator for cost in exact))
    return [int(cost * scale) for cost in exact]


def _reach(sums: list[int], start: int, limit: int) -> int:
    """Where the longest block from ``start`` ends, if it may not pass ``limit``."""
    return bisect_right(sums, sums[start] + limit) - 1


def _smallest_limit(sums: list[int], parts: int) -> int:
    low, high = 0, sums[-1]
    while low < high:
        limit, end = (low + high) // 2, 0
        for _ in range(parts):
            end = _reach(sums, end, limit)
        low, high = (low, limit) if end == len(sums) - 1 else (limit + 1, high)
    return low


def _most_even(sums: list[int], parts: int, limit: int) -> list[int]:
    count = len(sums) - 1
    scores, starts = {0: 0}, []
    for block in range(1, parts + 1):
        last_end = min(_reach(sums, max(scores), limit), count - (parts - block))
        scores, start = _add_block(sums, limit, scores, range(block, last_end + 1))
        starts.append(start)
    lengths, end = [], count
    for start in reversed(starts):
        lengths.append(end - start[end])
        end = start[end]
    return lengths[::-1]


def _add_block(
    sums: list[int], limit: int, before: dict[int, int], ends: range
) -> tuple[dict[int, int], dict[int, int]]:
    """For each end, the best score with one more block, and where that block starts.

    A score is a sum of squares, so the best start never falls as the end grows: halving finds all in O(n log n).
    """
    weight = len(sums) ** 2  # above any sum of squared lengths, which therefore only breaks ties
    scores, starts = {}, {}
    pending = [(ends, min(before), max(before))]
    while pending:
        span, first, last = pending.pop()
        if not span:
            continue
        middle = len(span) // 2
        end = span[middle]
        allowed = range(max(first, bisect_left(sums, sums[end] - limit)), min(last, end - 1) + 1)
        scores[end], length = min(
            (before[start] + weight * (sums[end] - sums[start]) ** 2 + (end - start) ** 2, end - start)
            for start in allowed
        )
        starts[end] = end - length
        pending += [(span[:middle], first, starts[end]), (span[middle + 1 :], starts[end], last)]
    return scores, starts
