"""verify finds the first loss and the first tensor that differ."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tightfit.engine.spec.result import Result
from tightfit.launcher.jobs.gates import Check
from tightfit.launcher.jobs.spec import JobSpec
from tightfit.launcher.jobs.tensors import Tolerance
from tightfit.launcher.jobs.verify import compare_losses, compare_tensors, verdict

ROUNDING = Tolerance(1e-4, 1e-5)
ONES = np.ones(2**20 + 5, np.float32)  # longer than one piece


@pytest.fixture
def compare(tmp_path):
    def run(ours, theirs, tolerance):
        for name, tensors in (("ours", ours), ("theirs", theirs)):
            (tmp_path / name / "weights").mkdir(parents=True, exist_ok=True)
            save_file(tensors, tmp_path / name / "weights" / "model.safetensors")
        return compare_tensors(tmp_path / "ours", tmp_path / "theirs", tolerance)

    return run


def ending_in(value):
    return {"a": ONES, "b": np.append(ONES[:-1], np.float32(value))}


def test_one_bit_fails_unless_rounding_is_allowed(compare):
    assert compare(ending_in(1), ending_in(1), None).passed
    check = compare(ending_in(1 + 2**-23), ending_in(1), None)
    assert not check.passed and "the first is b, by up to 1.19e-07" in check.detail
    assert compare(ending_in(1 + 2**-23), ending_in(1), ROUNDING).passed


@pytest.mark.parametrize("ours", [ending_in(1.01), ending_in(np.nan), {"a": ONES}, {"a": ONES, "b": ONES[:2]}])
def test_more_than_rounding_fails(compare, ours):
    assert not compare(ours, ending_in(1), ROUNDING).passed


def test_an_integer_buffer_must_be_equal(compare):
    assert not compare({"n": np.array([10**6])}, {"n": np.array([10**6 + 1])}, ROUNDING).passed


@pytest.mark.parametrize(("losses_agree", "advice"), [(True, "optimizer=sgd"), (False, "dropout off")])
def test_a_pipeline_that_differs_is_told_the_likely_cause(losses_agree, advice):
    config = {
        "model": {},
        "strategy": {"name": "gpipe"},
        "nproc": 1,
        "precision": "fp32",
        "optimizer": {"betas": [0.9, 0.999]},
    }
    checks = [Check("losses", losses_agree, ""), Check("weights and buffers", False, "")]
    assert advice in verdict(JobSpec("verify", "model", config), checks, Result())


def test_the_first_step_that_differs_is_named(tmp_path):
    for name, last in (("ours", 1.5), ("theirs", 1.25)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text(f'{{"step": 1, "loss": 2}}\n{{"step": 2, "loss": {last}}}\n')
    check = compare_losses(tmp_path / "ours", tmp_path / "theirs", None)
    assert not check.passed and "step 2 is the first to differ: 1.5 against 1.25" in check.detail
