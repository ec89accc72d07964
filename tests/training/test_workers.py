"""A data loader's worker is held to the budget."""

from toy_jobs import memory, run, toy, with_validation

from tightfit.engine.batches import loading

GIB = 2**30


def test_a_worker_past_the_budget_is_refused_with_a_budget_that_works(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "peak_resident_bytes", lambda: 200 * GIB)
    refused = run(toy(tmp_path / "refused", workers=1, memory=memory(budget="100GiB")))
    assert (refused.status, refused.steps, refused.peak_bytes) == ("infeasible", 0, 200 * GIB)
    enough = memory(budget=f"{refused.minimum_budget_bytes}B")
    result = run(toy(tmp_path / "enough", data=with_validation, workers=1, memory=enough))
    assert (result.status, result.worker_peak_bytes) == ("ok", 200 * GIB)
