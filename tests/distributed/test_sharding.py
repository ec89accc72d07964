import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from sharded_jobs import (
    Awkward,
    FailsOnOneProcess,
    Magnified,
    NotesExchanges,
    SharesGradients,
    count_exchanges,
    deep,
    lazy,
    matrices,
    run_together,
    wide,
)
from toy_jobs import (
    ADAMW,
    assert_close,
    assert_identical,
    memory,
    metric,
    result_of,
    run,
    toy,
    trained,
    weights,
)

from tightfit.engine.spec.job import AdaScaleOptions
from tightfit.engine.training.adamw_8bit import AdamW8bit
from tightfit.engine.training.muon import Muon

DECAYING = partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1)  # tells no gradient from a zero one
GROUPS = ({"match": "*.bias", "weight_decay": 0},)
# With two processes and one pass each, the sums are the unsharded ones to the last bit.
EXACT = {
    "adamw": {"model": deep, "optimizer": ADAMW, "steps": 5},
    "awkward": {"model": Awkward, "optimizer": DECAYING, "steps": 6, "param_groups": GROUPS},
    "shared-gradients": {"model": SharesGradients, "steps": 5},
    "muon": {"model": matrices, "optimizer": partial(torch.optim.Muon, lr=0.01)},
    "our-muon": {"model": wide, "optimizer": partial(Muon, lr=0.01)},
    "adamw-8bit": {"model": wide, "optimizer": partial(AdamW8bit, lr=0.01)},
    "lazy-rmsprop": {"model": lazy, "optimizer": partial(torch.optim.RMSprop, lr=1e-4)},
}
# The 6 batches leave a short window in which a process has none, and the last batch has fewer micro-batches.
ROUNDED = {
    "accumulated": {"model": Awkward, "accumulate": 2, "microbatches": 3, "clip_norm": 0.5},
    "adascale": {"model": Awkward, "accumulate": 2, "adascale": AdaScaleOptions(), "param_groups": GROUPS},
    "adascale-microbatches": {"model": wide, "accumulate": 2, "microbatches": 3, "adascale": AdaScaleOptions()},
}
STRATEGIES = {
    "offload": memory("offload", slices=3),
    "checkpoint": memory("checkpoint"),
    "region": memory("region", "70%"),
    "auto": memory("auto", "60%"),
    "dtr": memory("dtr", "100%"),
}
SUMMED = {"model": deep, "optimizer": ADAMW, "microbatches": 2, "clip_norm": 0.5}
RESUMED = {"model": wide, "optimizer": partial(torch.optim.AdamW, lr=1e-3, eps=1e-4), "save_every": 2}
# Past the third step the runtime is bypassed, and large gradients are reduced where they lie.
UNSHARDED = {"model": Awkward, "microbatches": 3, "steps": 6}
OVERFLOWING = {"model": wide, "precision": "fp16", "loss": partial(Magnified, 8), "steps": 8}


def job(folder, nproc, shard=True, **keys):
    return toy(folder, nproc=nproc, shard=shard, **({"optimizer": DECAYING} | keys))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharding")
    trained(job(root / "one", 1, **RESUMED, accumulate=2, steps=2))
    jobs = [job(root / name, 2, **keys) for name, keys in (EXACT | ROUNDED | {"fp16": OVERFLOWING}).items()]
    jobs += [job(root / f"{name}-whole", 2, False, **keys) for name, keys in (EXACT | {"fp16": OVERFLOWING}).items()]
    jobs += [job(root / name, 2, **SUMMED, memory=options) for name, options in STRATEGIES.items()]
    jobs += [
        job(root / "none", 2, **SUMMED),
        job(root / "awkward-offload", 2, **EXACT["awkward"], memory=memory("offload", slices=3)),
        job(root / "two", 2, **RESUMED, steps=4, memory=memory("offload", slices=2)),
        job(root / "two-again", 2, **RESUMED, steps=4, resume=root / "two/checkpoints/step-00000002"),
        job(root / "one-then-two", 2, **RESUMED, steps=4, resume=root / "one"),
        job(root / "failed", 2, model=FailsOnOneProcess, microbatches=1, steps=6),
    ]
    jobs += [
        job(root / "unsharded", 2, False, **UNSHARDED),
        job(root / "unsharded-none", 2, False, **SUMMED),
        job(root / "unsharded-auto", 2, False, **SUMMED, memory=STRATEGIES["auto"]),
        job(root / "unsharded-failed", 2, False, model=FailsOnOneProcess, steps=6),
        job(root / "noted", 2, False, model=partial(NotesExchanges, root), steps=2),
    ]
    run_together(jobs, 2, count_exchanges)
    return root


@pytest.mark.parametrize("name", [*EXACT, "fp16"])
def test_two_processes_train_as_they_do_unsharded(runs, name):
    assert_identical(weights(runs / name), weights(runs / f"{name}-whole"))
    for figure in ("loss", "skipped"):
        assert metric(runs / name, figure) == metric(runs / f"{name}-whole", figure)


def test_an_unsharded_exchange_begins_during_backward(runs):
    assert int((runs / "exchanges-0").read_text()) >= 7  # of the eight large weights that are behind the first layer


def test_unsharded_processes_train_as_one_process_does(runs, tmp_path):
    assert_close(weights(runs / "unsharded"), trained(job(tmp_path, 1, False, **UNSHARDED, accumulate=2)))


def test_an_unsharded_job_keeps_its_bits_and_its_share(runs):
    assert_identical(weights(runs / "unsharded-auto"), weights(runs / "unsharded-none"))
    peak, whole = (result_of(runs / f"unsharded-{name}")["tensor_peak_bytes"] for name in ("auto", "none"))
    assert peak <= 0.6 * whole


def test_an_overflow_in_one_share_skips_the_step_for_all(runs):
    assert {True, False} <= set(metric(runs / "fp16", "skipped"))


@pytest.mark.parametrize("name", ROUNDED)
def test_sharded_processes_train_as_one_process_does(runs, tmp_path, name):
    assert_close(weights(runs / name), trained(job(tmp_path, 1, **ROUNDED[name] | {"accumulate": 4})))
    for figure in ("loss", "gain", "grad_norm"):
        ours, theirs = ([value or 0 for value in metric(folder, figure)] for folder in (runs / name, tmp_path))
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_changes_no_bit_and_keeps_its_share(runs, name):
    assert_identical(weights(runs / name), weights(runs / "none"))
    share = STRATEGIES[name].budget.share or 1
    assert result_of(runs / name)["tensor_peak_bytes"] <= share * result_of(runs / "none")["tensor_peak_bytes"]


def test_awkward_weights_are_offloaded_too(runs):
    assert_identical(weights(runs / "awkward-offload"), weights(runs / "awkward"))


def test_each_process_holds_half_of_the_gradients_and_the_state(runs):
    size = sum(weight.nbytes for weight in deep().parameters())
    saved = result_of(runs / "adamw-whole")["tensor_peak_bytes"] - result_of(runs / "adamw")["tensor_peak_bytes"]
    assert saved > 1.1 * size  # 1.5, less the buckets and the gradient that is arriving


def test_each_process_saves_its_own_share(runs):
    files = sorted((runs / "two/checkpoints/step-00000004").glob("*.safetensors"))
    cut = [[key for key in load_file(file) if "2.weight/exp_avg@" in key] for file in files]
    assert cut == [["optimizer/2.weight/exp_avg@0"], ["optimizer/2.weight/exp_avg@32768"]]


def test_a_checkpoint_resumes_sharded_or_not(runs, tmp_path):
    assert_identical(weights(runs / "two-again"), weights(runs / "two"))
    assert_close(weights(runs / "one-then-two"), weights(runs / "two"))
    alone = job(tmp_path, 1, False, **RESUMED, accumulate=2, steps=4, resume=runs / "two/checkpoints/step-00000002")
    assert_close(trained(alone), weights(runs / "two"))


@pytest.mark.parametrize("name", ["failed", "unsharded-failed"])
def test_a_failure_in_one_backward_stops_all_with_a_checkpoint(runs, name):
    result = result_of(runs / name)
    assert result["status"] == "failed" and "the cause" in result["error"] and "resume=" in result["error"]


def test_three_processes_continue_from_two(runs, tmp_path):
    resumed = RESUMED | {"steps": 4, "resume": runs / "two/checkpoints/step-00000002"}
    awkward = {"model": Awkward, "clip_norm": 0.5}
    run_together([job(tmp_path / "resumed", 3, **resumed), job(tmp_path / "awkward", 3, **awkward)], 3)
    assert_close(weights(tmp_path / "resumed"), trained(job(tmp_path / "one", 1, **resumed, accumulate=3)))
    assert_close(weights(tmp_path / "awkward"), trained(job(tmp_path / "other", 1, **awkward, accumulate=3)))


def test_one_process_plans_for_many(runs, tmp_path, capsys):
    def planned_tensors(nproc):
        result = run(job(tmp_path / str(nproc), nproc, **EXACT["adamw"], command="plan"))
        assert result.status == "ok", result.error
        return json.loads((tmp_path / str(nproc) / "plan.json").read_text())["predicted_tensor_peak_bytes"]

    assert planned_tensors(2) == pytest.approx(result_of(runs / "adamw")["tensor_peak_bytes"], rel=0.05)
    assert planned_tensors(4) < 0.8 * planned_tensors(2)
    assert "One of 4 processes" in capsys.readouterr().out
