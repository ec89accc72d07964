"""The region simulators on cases small enough to work out by hand."""

from dataclasses import replace

import pytest
from region_choices import simulate_asyn

from tightfit.engine.planning.region.problem import Region, RegionChoice, RegionProblem, Weight
from tightfit.engine.planning.region.simulator import simulate_syn

KEEP, OFFLOAD = RegionChoice(), RegionChoice(True)
A, B, C = Weight("a", 100, 100), Weight("b", 200, 200), Weight("c", 400, 400)


def chain(*weights):
    """Each forward takes 2 s and each backward 3 s; 100 bytes travel in a second. Other bytes are 1 and 2."""
    return RegionProblem(tuple(Region(tuple(w), 2, 3, 1, 2) for w in weights), 100, 100)


@pytest.mark.parametrize("simulate", [simulate_syn, simulate_asyn])
def test_kept_regions_stay_and_cost_no_time(simulate):
    plan = simulate(chain([A], [B], [C]), [KEEP] * 3)
    assert (plan.memory, plan.step_seconds, plan.transfer_seconds) == ((701, 701, 701, 1102, 1302, 1402), 15, 0)


def test_offloaded_regions_are_present_only_while_they_run():
    plan = simulate_syn(chain([A], [B], [C]), [OFFLOAD] * 3)
    assert plan.memory == (101, 201, 401, 802, 402, 202)
    # The last region's backward follows its forward, so it is uploaded once.
    assert plan.step_seconds == 15 + (1 + 2 + 4) + (2 + 1) + (4 + 2 + 1)


def test_a_prefetch_trades_memory_for_time():
    problem = chain([], [B], [])
    on_demand = simulate_asyn(problem, [KEEP, OFFLOAD, KEEP])
    ahead = simulate_asyn(problem, [RegionChoice(forward_prefetch=1), OFFLOAD, RegionChoice(backward_prefetch=1)])
    assert (on_demand.memory, on_demand.step_seconds) == ((1, 201, 1, 2, 402, 202), 19)
    assert (ahead.memory, ahead.step_seconds) == ((201, 201, 1, 202, 402, 202), 15)


def test_compute_waits_for_a_download_only_at_the_limit():
    problem = chain([A], [B], [C])
    free, limited = (simulate_asyn(problem, [OFFLOAD] * 3, limit) for limit in (802, 0))
    assert free.memory[3:] == (802, 802, 402)
    assert limited.memory[3:] == (802, 402, 202)
    assert free.step_seconds == 26 and limited.step_seconds == 32


def test_a_frozen_weight_has_nothing_to_download():
    plan = simulate_syn(chain([Weight("frozen", 100)], []), [OFFLOAD, KEEP])
    assert (plan.memory, plan.transfer_seconds) == ((101, 1, 2, 102), 2)


def test_a_shared_weight_leaves_only_with_all_its_users():
    problem = chain([A], [], [A])
    assert simulate_syn(problem, [OFFLOAD, KEEP, KEEP]).memory == simulate_syn(problem, [KEEP] * 3).memory
    plan = simulate_syn(problem, [OFFLOAD, KEEP, OFFLOAD])
    # Its gradient waits on the device between the two backwards, and is downloaded once.
    assert (plan.memory, plan.transfer_seconds) == ((101, 1, 101, 202, 102, 202), 3 + 1)
    assert plan.offloaded_weights == {"a"}


def test_optimizer_state_leaves_with_its_weight_at_a_price():
    problem = chain([replace(A, state_bytes=200, offload_seconds=7)])
    assert simulate_syn(problem, [KEEP]).memory == (301, 402)
    for simulate in (simulate_syn, simulate_asyn):
        plan = simulate(problem, [OFFLOAD])
        assert (plan.memory, plan.step_seconds) == ((101, 202), 5 + 2 + 7)


def test_the_printout_lists_forward_then_backward():
    choices = [RegionChoice(True, forward_prefetch=1), RegionChoice(True, backward_prefetch=0)]
    assert simulate_asyn(chain([A], [B]), choices).lines("gpt") == [
        "****************** execution plan *******************",
        "| gpt forward | region id: 0 | need_offload: True | to_prefetch: 1",
        "| gpt forward | region id: 1 | need_offload: True | to_prefetch: None",
        "| gpt backward | region id: 1 | need_offload: True | to_prefetch: 0",
        "| gpt backward | region id: 0 | need_offload: True | to_prefetch: None",
    ]
