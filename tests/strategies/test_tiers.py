"""Plans for a device, a RAM and a disk that each have a size, on the simulator."""

from dataclasses import replace

import pytest
from toy_traces import CPU, GPU, MIB, problem_of, stack

from tightfit.engine.planning.joint.descent import Descent
from tightfit.engine.residency.plan import Plan
from tightfit.engine.residency.trace import Kind, Operator, Storage, Trace
from tightfit.engine.strategies import auto, offload, region
from tightfit.engine.strategies.problem import Room

DISK = 2e9
DEVICES = pytest.mark.parametrize("costs", [GPU, CPU], ids=["gpu", "cpu"])


def solve(trace, costs, device_mib, ram_mib, strategy=auto):
    problem = problem_of(trace, replace(costs, host_bytes=ram_mib * MIB, disk=DISK))
    plan = strategy.plan(problem, Room(device_mib * MIB, counts_workspace=False))
    outcome = problem.simulate(plan)
    assert outcome.host_bytes <= ram_mib * MIB and not outcome.forced_bytes
    assert strategy is offload or outcome.peak <= device_mib * MIB
    return plan, outcome, problem.trace_of(plan).storages


@DEVICES
def test_what_the_ram_cannot_hold_is_recomputed_though_the_disk_would_be_faster(costs):
    trace = stack(product=1.0, trained=False)
    ample, short = (solve(trace, costs, 700, ram)[1] for ram in (4096, 512))
    assert ample.host_bytes > 512 * MIB
    assert short.disk_bytes == 0 and short.recompute > ample.recompute


@DEVICES
def test_more_ram_is_never_slower(costs):
    outcomes = [solve(stack(product=2e-2), costs, 500, ram)[1] for ram in (2400, 1600, 1200, 600, 0)]
    assert [outcome.seconds for outcome in outcomes] == sorted(outcome.seconds for outcome in outcomes)
    assert outcomes[0].disk_bytes == 0 < outcomes[-2].disk_bytes < outcomes[-1].disk_bytes


def test_spare_ram_goes_to_what_is_dearest_to_recompute():
    trace = stack(product=0.1, trained=False, weight=MIB)
    dear = {operator.makes[0] for operator in trace.operators if operator.name == "product" and operator.unit in (1, 4)}
    for operator in trace.operators:
        operator.seconds *= 5 if dear.intersection(operator.makes) else 1
    plan = solve(trace, GPU, 450, 480)[0]
    dropped = {index for actions in plan.actions.values() for action, index in actions if action == "drop"}
    assert dropped.isdisjoint(dear) and any(trace.storages[index].name == "product" for index in dropped)


def test_small_weights_do_not_go_to_the_disk_to_make_room_for_a_cheap_replay():
    plan, outcome, storages = solve(stack(layers=16, weight=MIB // 16, product=2e-2), CPU, 449, 0)
    assert outcome.disk_bytes and min(storages[index].nbytes for index in plan.named | plan.absent) > MIB


def blocks_of(count, depth):
    """Each operator of a block reads the result before it, and backward reads them all in turn. Each is 64 MiB."""
    storages, forward, backward = [Storage(64 * MIB, Kind.INPUT)], [], []
    for made in range(1, count * depth + 1):
        storages.append(Storage(64 * MIB, Kind.ACTIVATION))
        unit = (made - 1) // depth
        forward.append(Operator("layer", (made - 1,), makes=(made,), needs=(made - 1,), seconds=1e-2, unit=unit))
        backward[:0] = [Operator("scale", seconds=1e-2, unit=unit, backward=True, makes=(count * depth + made,))]
        backward[1:1] = [Operator("gradient", (made,), frees=(made,), seconds=1e-2, unit=unit, backward=True)]
    storages += [Storage(8, Kind.ACTIVATION) for _ in forward]
    return Trace(storages, forward + backward, [f"block {unit}" for unit in range(count)])


def test_a_block_whose_replay_does_not_fit_the_device_is_replayed_in_stages(monkeypatch):
    monkeypatch.setattr(auto._Search, "try_checkpointing", lambda search: None)
    plan, outcome, _ = solve(blocks_of(4, 6), GPU, 6 * 64 + 1, 4 * 64)
    assert outcome.disk_bytes == 0
    assert any(action == "replay" for actions in plan.actions.values() for action, _ in actions)


@DEVICES
def test_the_disk_gets_frozen_weights_and_is_never_written(costs):
    plan, outcome, storages = solve(stack(weight=256 * MIB, trained=False), costs, 700, 1500)
    assert {storages[index].kind for index in plan.on_disk} == {Kind.WEIGHT}
    assert outcome.disk_read_bytes >= outcome.disk_bytes > 0 == outcome.disk_write_bytes


@DEVICES
@pytest.mark.parametrize("strategy", [auto, offload, region])
def test_every_strategy_names_what_goes_to_the_disk_and_pays_for_it(costs, strategy):
    plan, outcome, storages = solve(stack(width=MIB, weight=64 * MIB), costs, 500, 512, strategy)
    assert outcome.disk_bytes == sum(storages[index].nbytes for index in plan.on_disk) > 0
    assert outcome.seconds >= 0.9 * (outcome.disk_read_bytes + outcome.disk_write_bytes) / DISK


@DEVICES
def test_the_disk_works_beside_the_kernels(costs):
    trace = stack(16, width=MIB, weight=64 * MIB, product=0.2)
    outcome = solve(trace, replace(costs, upload=25e9, download=25e9), 800, 0)[1]
    assert outcome.stalled_seconds < 0.5 * (outcome.disk_read_bytes + outcome.disk_write_bytes) / DISK


@DEVICES
def test_a_deeper_model_takes_hardly_more_rounds_of_the_solver(costs, monkeypatch):
    rounds, move = [], Descent._move
    monkeypatch.setattr(Descent, "_move", lambda *args: rounds.append(1) or move(*args))
    monkeypatch.setattr(auto, "_SEARCHED", 1)
    solve(stack(100, width=8 * MIB, weight=MIB), costs, 1000, 600)
    shallow = len(rounds)
    solve(stack(400, width=8 * MIB, weight=MIB), costs, 4000, 2400)
    assert len(rounds) - shallow < 1.5 * shallow


def test_checkpointing_that_fits_only_by_recomputing_over_and_over_is_no_candidate(monkeypatch):
    monkeypatch.setattr(auto.checkpoint, "leanest", lambda _: Plan("checkpoint", recorded=None, heuristic="dtr_eq"))
    assert solve(blocks_of(1, 60), GPU, 4 * 64 + 1, 0)[0].strategy == "auto"
    monkeypatch.setattr(auto, "_MOST_RECOMPUTED", 1000)
    assert solve(blocks_of(1, 60), GPU, 4 * 64 + 1, 0)[1].recompute > 2


def test_a_model_that_cannot_do_without_the_disk_gets_fewer_searches(monkeypatch):
    searches, descend = [], auto._Search._descend
    monkeypatch.setattr(auto._Search, "_descend", lambda *args: searches.append(1) or descend(*args))
    monkeypatch.setattr(auto, "_SEARCHED_WITH_DISK", 1)
    assert solve(stack(weight=256 * MIB), GPU, 1200, 1500)[1].disk_bytes > 0
    assert len(searches) == 1
