"""Resuming and benchmarking on a GPU, and jobs on two of them."""

import csv
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.gpu
JOB = (
    "model.width=128",
    "model.layers=4",
    "model.context=32",
    "data=synthetic_tokens",
    "optimizer=sgd",
    "timeout=3m",
    "device=cuda",
)


def launch(folder, *arguments):
    command = [sys.executable, "-m", "tightfit.launcher", *JOB, *arguments, f"hydra.run.dir={folder}"]
    subprocess.run(command, cwd=folder.parent, check=False)
    result = json.loads((folder / "result.json").read_text())
    assert result["status"] == "ok", result["error"]
    return folder


def weights(folder):
    found = {name: t for file in (folder / "weights").glob("*.safetensors") for name, t in load_file(file).items()}
    assert found
    return found


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-4, atol=1e-5)


def test_a_run_with_dropout_resumes_under_another_strategy(tmp_path):
    job = ("model.dropout=0.1", "steps=4")
    whole = launch(tmp_path / "whole", *job, "strategy=offload", "save_every=2")
    resumed = launch(tmp_path / "resumed", *job, "strategy=none", f"resume={whole}/checkpoints/step-00000002")
    assert_same_weights(resumed, whole)


def test_bench_times_the_device(tmp_path):
    folder = launch(tmp_path / "bench", "bench", "strategy=checkpoint", "n_reps=2", "dry_run=1", "baseline=false")
    with (folder / "bench.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    assert all(0 < float(row["remat_compute_time"]) < float(row["gpu_time"]) <= float(row["time"]) for row in rows)


@pytest.fixture(scope="module")
def on_one(tmp_path_factory):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs, for NCCL")
    folder = tmp_path_factory.mktemp("one") / "run"
    return launch(folder, "strategy=none", "steps=3", "microbatches=4", "accumulate=2")


@pytest.mark.real_gpu("a second GPU, and NCCL")
@pytest.mark.parametrize(
    "keys",
    [
        "strategy=gpipe stages=2 accumulate=2",
        "strategy=gpipe stages=2 accumulate=2 strategy.schedule=1f1b",
        "strategy=offload nproc=2",
    ],
)
def test_two_gpus_train_as_one_does(on_one, tmp_path, keys):
    assert_same_weights(launch(tmp_path / "run", "steps=3", "microbatches=4", *keys.split()), on_one)
