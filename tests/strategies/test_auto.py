"""The joint solver's plans, on the simulator."""

from dataclasses import replace

import pytest
from toy_traces import CPU, GPU, MIB, problem_of, stack

from tightfit.engine.residency.trace import Kind
from tightfit.engine.strategies import auto, checkpoint
from tightfit.engine.strategies.problem import Room


def solve(problem, share):
    plan = auto.plan(problem, Room(share * problem.ordinary.peak, counts_workspace=False))
    return plan, problem.simulate(plan)


def names(problem, plan, wanted):
    storages = problem.trace_of(plan).storages
    return {storages[i].name for actions in plan.actions.values() for action, i in actions if action == wanted}


@pytest.mark.parametrize("costs", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("shape", [{}, {"whole_gradients": True}, {"passes": 2}], ids=str)
def test_plans_fit_without_eviction_on_demand_and_more_memory_is_never_slower(costs, shape):
    problem = problem_of(stack(6, seed=len(str(shape))), costs, **shape)
    lowest = problem.simulate(auto.leanest(problem)).peak / problem.ordinary.peak
    seconds = []
    for share in (lowest + (0.99 - lowest) * step / 5 for step in range(5, -1, -1)):
        plan, outcome = solve(problem, share + 1e-9)
        assert outcome.peak <= (share + 1e-9) * problem.ordinary.peak
        assert not outcome.forced_bytes
        seconds.append(problem.step_seconds(plan, outcome))
    assert seconds == sorted(seconds)


@pytest.mark.parametrize("costs", [GPU, CPU, replace(GPU, upload=1e8, download=1e8)], ids=["gpu", "cpu", "slow link"])
def test_it_never_loses_to_checkpointing(costs):
    problem = problem_of(stack(), costs)
    theirs = problem.simulate(checkpoint.leanest(problem))
    assert solve(problem, theirs.peak / problem.ordinary.peak + 1e-9)[1].seconds <= theirs.seconds


def test_cheap_operators_are_recomputed_and_costly_ones_kept():
    problem = problem_of(stack(trained=False), replace(GPU, upload=1e8, download=1e8))
    plan, outcome = solve(problem, 0.8)
    assert "activation" in names(problem, plan, "drop") and "product" not in names(problem, plan, "drop")
    assert outcome.seconds < 1.02 * problem.ordinary.seconds and not outcome.uploaded_bytes


def test_an_idle_link_takes_what_would_be_costly_to_recompute():
    problem = problem_of(stack(product=2e-2, trained=False))
    plan, outcome = solve(problem, 0.35)
    assert "product" in names(problem, plan, "fetch") - names(problem, plan, "drop")
    assert outcome.seconds < 1.02 * problem.ordinary.seconds and outcome.stalled_seconds == 0


def test_optimizer_state_is_fetched_whole_and_ahead_of_its_update():
    problem = problem_of(stack(width=MIB, weight=64 * MIB, product=1e-2))
    plan, outcome = solve(problem, 0.5)
    storages = problem.trace_of(plan).storages
    fetched = {i for actions in plan.actions.values() for action, i in actions if action == "fetch"}
    assert sum(storages[index].kind is Kind.STATE for index in fetched) >= 8
    assert outcome.stalled_seconds < 0.02 * outcome.seconds


def test_a_frozen_weight_is_never_downloaded():
    outcome = solve(problem_of(stack(width=MIB // 1024, weight=64 * MIB, trained=False)), 0.5)[1]
    assert outcome.uploaded_bytes > 0 == outcome.downloaded_bytes


def test_a_step_that_the_host_bounds_gets_few_actions_and_no_more_early_updates_than_it_needs():
    problem = problem_of(stack(40, width=8192, weight=65536, product=1e-5), CPU)
    plan, _ = solve(problem, 0.95)
    assert len(plan.early) + sum(map(len, plan.actions.values())) + len(plan.absent) <= 12


def test_on_the_cpu_the_smallest_weights_are_updated_after_backward():
    trace = stack(product=1.0)
    trace.parameters[3] = replace(trace.parameters[3], nbytes=1024)
    assert auto._early_sets(problem_of(trace, CPU)) == [frozenset(range(8)) - {3}]
    assert auto._early_sets(problem_of(trace, GPU)) == [frozenset(range(8))]


def test_an_activation_is_not_written_out_while_an_extension_may_still_fill_it():
    problem = problem_of(stack(product=2.0, trained=False), replace(CPU, spare_core=True))
    plan, _ = solve(problem, 0.4)
    touches, operators = problem.trace_of(plan).touches, problem.trace_of(plan).operators
    saves = [(at, index) for at, actions in plan.actions.items() for action, index in actions if action == "save"]
    assert saves and all(use < at or operators[use].backward for at, index in saves for use in touches[index])


def test_on_a_gpu_an_activation_is_not_downloaded_before_an_operator_has_read_it():
    problem = problem_of(stack(trained=False), GPU)
    plan, _ = solve(problem, 0.4)
    trace = problem.trace_of(plan)
    saves = [(at, index) for at, actions in plan.actions.items() for action, index in actions if action == "save"]
    made = [(at, trace.touches[index]) for at, index in saves if trace.storages[index].kind is Kind.ACTIVATION]
    assert made and all(touches[1] < at for at, touches in made)


def test_the_leanest_plan_has_room_for_all_operands_of_a_foreign_optimizer():
    problem = problem_of(stack(), CPU, update_bytes=900 * MIB)
    assert problem.simulate(auto.leanest(problem)).peak_with_workspace >= 900 * MIB
