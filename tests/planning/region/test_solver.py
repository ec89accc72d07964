"""Properties of the region solvers, on seeded random models with shared, frozen and weightless parts."""

import random
from itertools import product
from statistics import mean

import pytest
from region_choices import simulate_asyn

from tightfit.engine.planning.region.problem import Region, RegionChoice, RegionProblem, Weight
from tightfit.engine.planning.region.simulator import simulate_syn
from tightfit.engine.planning.region.solver import lowest_peak, solve
from tightfit.engine.spec.errors import BudgetTooSmall, ConfigError

SOLVERS = ("syn", "asyn")


def random_case(seed, count):
    """A problem, and an aim between its lowest peak and its plain one."""
    rng = random.Random(seed)

    def weight(key):
        size = rng.randint(1, 1000)
        return Weight(key, size, size * (rng.random() < 0.8), size * rng.choice((0, 2)), rng.choice((0, 0.1)))

    shared = [weight(name) for name in "xyz"[: rng.randint(0, 3)]]
    regions, activations = [], 0
    for index in range(count):
        weights = [weight(index)] * (rng.random() < 0.85) + [w for w in shared if rng.random() < 2 / count]
        activations += rng.randint(0, 300)
        seconds = rng.uniform(0.1, 1)
        sizes = activations + rng.randint(0, 200), activations + rng.randint(0, 600)
        regions.append(Region(tuple(weights), seconds, 2 * seconds, *sizes))
    rate = rng.choice((200, 1000, 5000))
    problem = RegionProblem(tuple(regions), rate, 0.8 * rate)
    return problem, rng.randint(lowest_peak(problem), plain_peak(problem))


def plain_peak(problem):
    return simulate_syn(problem, [RegionChoice()] * len(problem.regions)).peak_bytes


def every_syn_plan(problem):
    for flags in product((False, True), repeat=len(problem.regions)):
        yield simulate_syn(problem, [RegionChoice(flag) for flag in flags])


def every_asyn_plan(problem, aim):
    """Every set of offloaded regions that fits, with every assignment of prefetches to hosts."""
    count = len(problem.regions)
    for base in every_syn_plan(problem):
        if base.peak_bytes > aim:
            continue
        flags = [choice.need_offload for choice in base.choices]
        later = [[None, *(r for r in range(host + 1, count) if flags[r])] for host in range(count)]
        earlier = [[None, *(r for r in range(host) if flags[r])] for host in range(count)]
        for forward, backward in product(product(*later), product(*earlier)):
            yield simulate_asyn(problem, list(map(RegionChoice, flags, forward, backward)), aim)


def blocks(count, upload_seconds):
    regions = [Region((Weight(index, 100, 100),), 1, 2, 10 * index, 10 * index) for index in range(count)]
    return RegionProblem(tuple(regions), 100 / upload_seconds, 100 / upload_seconds)


@pytest.mark.parametrize("seed", range(40))
def test_both_plans_fit_in_simulation_and_asyn_is_no_slower(seed):
    problem, aim = random_case(seed, count=1 + seed % 16)
    syn, asyn = (solve(problem, aim, solver) for solver in SOLVERS)
    assert simulate_syn(problem, syn.choices) == syn
    assert simulate_asyn(problem, asyn.choices, aim) == asyn
    assert syn.peak_bytes <= aim and asyn.peak_bytes <= aim
    assert asyn.compute_seconds - 1e-9 <= asyn.step_seconds <= syn.step_seconds + 1e-9
    for choice in asyn.choices:
        targets = {choice.forward_prefetch, choice.backward_prefetch} - {None}
        assert all(asyn.choices[target].need_offload for target in targets)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_lowest_peak_is_reachable_and_nothing_lower_is(solver, seed):
    problem, _ = random_case(seed, count=5)
    lowest = lowest_peak(problem)
    assert lowest == min(plan.peak_bytes for plan in every_syn_plan(problem))
    assert solve(problem, lowest, solver).peak_bytes == lowest
    with pytest.raises(BudgetTooSmall, match="every region offloaded"):
        solve(problem, lowest - 1, solver)


@pytest.mark.parametrize("seed", range(20))
def test_syn_offloads_no_region_that_could_stay(seed):
    problem, aim = random_case(seed, count=12)
    choices = solve(problem, aim, "syn").choices
    for index in (index for index, choice in enumerate(choices) if choice.need_offload):
        assert simulate_syn(problem, [*choices[:index], RegionChoice(), *choices[index + 1 :]]).peak_bytes > aim


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("count", [0, 1, 9])
def test_a_roomy_aim_offloads_nothing(solver, count):
    problem, _ = random_case(0, count)
    for aim in (plain_peak(problem), 2**70):
        plan = solve(problem, aim, solver)
        assert plan.choices == (RegionChoice(),) * count and plan.step_seconds == plan.compute_seconds


def test_syn_is_close_to_brute_force():
    ratios = []
    for seed in range(40):
        problem, aim = random_case(seed, count=7)
        best = min(plan.step_seconds for plan in every_syn_plan(problem) if plan.peak_bytes <= aim)
        ratios.append(solve(problem, aim, "syn").step_seconds / best)
    assert min(ratios) > 1 - 1e-9 and mean(ratios) < 1.005 and max(ratios) < 1.05


def test_asyn_is_close_to_brute_force():
    ratios = []
    for seed in range(20):
        problem, aim = random_case(seed, count=4)
        best = min(plan.step_seconds for plan in every_asyn_plan(problem, aim) if plan.peak_bytes <= aim)
        ratios.append(solve(problem, aim, "asyn").step_seconds / best)
    assert min(ratios) > 1 - 1e-9 and mean(ratios) < 1.01 and max(ratios) < 1.1


@pytest.mark.parametrize(("upload_seconds", "share"), [(0.5, 0.4), (2.0, 0.7)])
def test_asyn_hides_most_transfers_in_a_long_model(upload_seconds, share):
    problem = blocks(120, upload_seconds)
    plan = solve(problem, int(share * plain_peak(problem)))
    assert plan.step_seconds - plan.compute_seconds < 0.1 * plan.transfer_seconds


def test_a_tied_pair_is_offloaded_together_when_neither_alone_saves_anything():
    tied = Weight("tied", 100)
    problem = RegionProblem(tuple(Region(w, 1, 1, n, n) for w, n in [((tied,), 0), ((), 500), ((tied,), 0)]), 1, 1)
    assert [choice.need_offload for choice in solve(problem, 500).choices] == [True, False, True]


def test_an_unknown_solver_or_a_dead_link_is_named():
    with pytest.raises(ConfigError, match="solver=fast"):
        solve(blocks(2, 1), 10**6, "fast")
    with pytest.raises(ConfigError, match="Bandwidths"):
        solve(RegionProblem((), 0, 1), 10**6)
