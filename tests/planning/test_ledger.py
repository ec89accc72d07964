"""What leaves on demand, and which of a plan's downloads are kept."""

import pytest
from toy_traces import GPU, MIB

from tightfit.engine.planning.simulator import simulate
from tightfit.engine.residency.plan import Plan
from tightfit.engine.residency.trace import Kind, Operator, Storage, Trace


def test_a_weight_that_every_step_of_a_loop_reads_is_not_evicted():
    storages, operators = [Storage(MIB, Kind.WEIGHT)], []
    for made in range(1, 200, 2):
        storages += [Storage(MIB, Kind.ACTIVATION)] * 2
        operators += [Operator("product", (0,), makes=(made,)), Operator("tanh", (made,), makes=(made + 1,))]
    outcome = simulate(Trace(storages, operators), Plan("auto", limit=40 * MIB), GPU)
    assert outcome.peak == 40 * MIB and outcome.uploaded_bytes == 0


@pytest.mark.parametrize(
    ("saved_at", "spilled_at", "is_kept"),
    [(0, 2, True), (0, 3, False), (2, 3, False), (3, 4, True), (3, 1, True), (0, None, False)],
)
def test_a_download_is_started_only_if_no_write_comes_before_the_tensor_leaves(saved_at, spilled_at, is_kept):
    operators = [Operator("read", (0,)), Operator("other"), Operator("update", (0,), writes=(0,)), Operator("other")]
    plan = Plan("auto", actions={saved_at: [("save", 0)]})
    if spilled_at is not None:
        plan.add(spilled_at, "spill", 0)
    plan.remove_useless_saves(Trace([Storage(MIB, Kind.WEIGHT)], operators))
    assert (saved_at in plan.actions) == is_kept
