import random
from itertools import combinations, pairwise

import pytest

from tightfit.engine.planning.partition import partition


def by_trying_every_cut(costs, parts):
    def rank(edges):
        sums = [sum(costs[a:b]) for a, b in pairwise(edges)]
        lengths = [b - a for a, b in pairwise(edges)]
        return max(sums), sum(s * s for s in sums), sum(n * n for n in lengths), lengths[::-1]

    cuts = combinations(range(1, len(costs)), parts - 1)
    return min(rank((0, *cut, len(costs))) for cut in cuts)[-1][::-1]


@pytest.mark.parametrize(
    ("costs", "parts", "lengths"),
    [
        ([1, 2, 3, 4, 5, 6], 2, [4, 2]),
        ([0, 0], 2, [1, 1]),
        ([11, 11, 20, 20], 3, [2, 1, 1]),
        ([0] * 7, 3, [3, 2, 2]),
        ([100, 1, 1, 1, 1], 3, [1, 2, 2]),
        ([0.1] * 9, 3, [3, 3, 3]),
        ([1] * 1000, 8, [125] * 8),
    ],
)
def test_known_cuts(costs, parts, lengths):
    assert partition(costs, parts) == lengths


def test_the_cut_is_the_best_of_all_cuts():
    draw = random.Random(0)
    for _ in range(1000):
        costs = [draw.randint(0, draw.choice([1, 3, 20])) for _ in range(draw.randint(4, 10))]
        parts = draw.randint(1, 4)
        assert partition(costs, parts) == by_trying_every_cut(costs, parts)


@pytest.mark.parametrize(
    ("costs", "parts"), [([42], 0), ([42], -1), ([42], 2), ([], 1), ([1, -1], 1), ([float("nan")], 1)]
)
def test_an_impossible_request_is_a_value_error(costs, parts):
    with pytest.raises(ValueError):
        partition(costs, parts)
