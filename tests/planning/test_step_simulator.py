"""The simulator's five clocks, on steps short enough to time by hand."""

from dataclasses import replace

import pytest

from tightfit.engine.planning.costs import Costs, HostCosts
from tightfit.engine.planning.simulator import simulate
from tightfit.engine.residency.plan import Plan
from tightfit.engine.residency.trace import Kind, Operator, Storage, Trace

SIZE = 10**6
NO_HOST = HostCosts(*[0.0] * len(HostCosts._fields))
# A copy takes 2 seconds, and each kernel 1.
GPU = Costs(SIZE / 2, SIZE / 2, SIZE / 2, 1, 1, latency=0, host=NO_HOST, overlaps=True)


def idle_tensor(kernels=8):
    """The first kernel makes it and the last reads it."""
    middle = [Operator("other", seconds=1) for _ in range(kernels - 2)]
    operators = [Operator("make", makes=(0,), seconds=1), *middle, Operator("read", (0,), frees=(0,), seconds=1)]
    return Trace([Storage(SIZE, Kind.ACTIVATION)], operators)


def plan_of(**positions):
    return Plan("auto", actions={position: [(action, 0)] for action, position in positions.items()})


def test_copies_that_start_in_time_are_hidden_and_hold_their_memory_meanwhile():
    outcome = simulate(idle_tensor(), plan_of(save=1, spill=3, fetch=5), GPU)
    assert (outcome.seconds, outcome.stalled_seconds) == (8, 0)
    assert [nbytes // SIZE for nbytes in outcome.timeline] == [1, 1, 1, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("actions", "stalled"), [({"spill": 1, "fetch": 5}, 2), ({"save": 1, "spill": 2, "fetch": 6}, 2), ({"spill": 1}, 4)]
)
def test_kernels_wait_for_memory_to_be_free_and_for_their_inputs(actions, stalled):
    outcome = simulate(idle_tensor(), plan_of(**actions), GPU)
    assert (outcome.seconds, outcome.stalled_seconds) == (8 + stalled, stalled)


@pytest.mark.parametrize(("overlaps", "host", "seconds"), [(True, 0.5, 8.5), (True, 3, 25), (False, 0.5, 12)])
def test_the_host_runs_ahead_of_a_gpu_and_takes_turns_with_a_cpu(overlaps, host, seconds):
    trace = idle_tensor()
    for operator in trace.operators:
        operator.host_seconds = host
    assert simulate(trace, Plan("none"), replace(GPU, overlaps=overlaps)).seconds == seconds


@pytest.mark.parametrize("overlaps", [True, False], ids=["gpu", "cpu"])
@pytest.mark.parametrize("how", [{"on_disk": {0}}, {"host_bytes": SIZE - 1}], ids=["planned", "overflowing"])
def test_a_copy_on_the_disk_takes_the_disks_time_beside_the_kernels(overlaps, how):
    link = {"upload": 1e12, "download": 1e12, "overlaps": overlaps}
    costs = replace(GPU, **link, disk=SIZE / 3, host_bytes=how.get("host_bytes", SIZE))
    plan = replace(plan_of(save=1, spill=3, fetch=5), on_disk=how.get("on_disk", set()))
    outcome = simulate(idle_tensor(), plan, costs)
    assert outcome.seconds == pytest.approx(10, abs=0.01)  # Two kernels hide two of each copy's three seconds.
    assert (outcome.host_bytes, outcome.disk_bytes) == (0, SIZE)
    assert (outcome.disk_read_bytes, outcome.disk_write_bytes) == (SIZE, SIZE)


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    costs = replace(GPU, memory=10, flops=100)
    assert (costs.kernel_seconds(1000, 10), costs.kernel_seconds(10, 1000)) == (10, 100)
