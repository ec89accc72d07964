"""A validation set that needs more memory than training does."""

from toy_faults import Widening, longer_in_validation
from toy_jobs import memory, result_of, run_apart, toy

from tightfit.engine.spec.budget import MIB


def outcome(folder, budget, **keys):
    run_apart(
        toy(folder, model=Widening, data=longer_in_validation, batch_size=8, memory=memory("auto", budget), **keys)
    )
    return result_of(folder)


def test_the_minimum_that_validation_names_covers_its_later_operators_and_batches(tmp_path):
    # So much more than training needs that, by the last step, nothing watches its operators.
    budget = outcome(tmp_path / "plan", "auto", command="plan")["floor_bytes"] // MIB + 300
    refused = outcome(tmp_path / "refused", f"{budget}MiB", steps=5)
    assert (refused["status"], refused["steps"]) == ("infeasible", 5) and "validation" in refused["error"]
    assert refused["peak_bytes"] <= budget * MIB
    minimum = refused["minimum_budget_bytes"]
    again = outcome(tmp_path / "again", f"{minimum // MIB}MiB", steps=5, resume=tmp_path / "refused")
    assert again["status"] == "ok", again["error"]
    assert 0.8 * minimum < again["peak_bytes"] <= minimum
