import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from toy_faults import Branching, Counting, break_down, kill_self, refuse_from_now_on
from toy_jobs import (
    Points,
    after_steps,
    assert_close,
    assert_identical,
    free_port,
    memory,
    metric,
    mlp,
    noisy,
    result_of,
    run_apart,
    signal_group,
    toy,
    trained,
    weights,
    with_validation,
)

from tightfit.engine.spec.job import AdaScaleOptions

DECAYING = partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1)  # tells no gradient from a zero one
RESTING = partial(torch.optim.SGD, lr=0.0)


@pytest.mark.parametrize(
    ("processes", "accumulate", "keys"),
    [
        (2, 2, {"adascale": AdaScaleOptions(), "clip_norm": 0.5, "memory": memory("offload", slices=2)}),
        (4, 1, {"model": Branching, "optimizer": DECAYING}),
    ],
    ids=["adascale-offload", "unused-parameters-and-batch-norm"],
)
def test_processes_and_accumulation_are_interchangeable(tmp_path, processes, accumulate, keys):
    """The 6 batches leave a short second window, in which some replicas get none; so do the 3 of validation."""
    job = partial(toy, data=with_validation, shuffle=True, **keys)
    one, many = tmp_path / "one", tmp_path / "many"
    assert run_apart(job(many, accumulate=accumulate), processes) == [0] * processes
    assert_close(weights(many), trained(job(one, accumulate=4)))
    for name in ("loss", "gain") if "adascale" in keys else ("loss",):
        assert metric(many, name) == pytest.approx(metric(one, name), rel=1e-4)
    for name in ("val_loss", "val_accuracy"):
        assert result_of(many)[name] == pytest.approx(result_of(one)[name], rel=1e-4)


@pytest.mark.parametrize("keys", [{}, {"shard": True, "nproc": 2, "memory": memory("offload", slices=2)}])
def test_what_a_pass_writes_is_the_first_replicas(tmp_path, keys):
    """A second replica that kept its own would give another loss."""
    assert run_apart(toy(tmp_path, model=Counting, batch_size=2, steps=5, optimizer=RESTING, **keys), 2) == [0, 0]
    torch.manual_seed(0)
    body, points, seen = mlp(), Points(), torch.zeros(6)
    for step, loss in enumerate(metric(tmp_path, "loss")):
        first, second = points.inputs[4 * step : 4 * step + 4].split(2)
        logits = torch.cat([body(x + 3 * (seen + x.sum(0))) for x in (first, second)])
        expected = torch.nn.functional.cross_entropy(logits, points.labels[4 * step : 4 * step + 4])
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        seen += first.sum(0)
    for name in ("seen", "unversioned", "frozen"):
        torch.testing.assert_close(weights(tmp_path)[name], seen)


def test_a_signal_to_one_process_stops_all_with_a_checkpoint_of_each_ones_generators(tmp_path):
    stop = partial(after_steps, 4, partial(signal_group, signal.SIGTERM), rank=1)
    assert run_apart(noisy(tmp_path / "stopped"), 2, stop) == [143, 143]
    assert run_apart(noisy(tmp_path / "resumed", resume=tmp_path / "stopped"), 2) == [0, 0]
    assert run_apart(noisy(tmp_path / "whole"), 2) == [0, 0]
    assert_identical(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))


def test_processes_agree_on_a_refusal_and_one_can_resume_from_it(tmp_path):
    job = partial(noisy, model=mlp, optimizer=DECAYING)
    assert run_apart(job(tmp_path / "refused"), 2, partial(after_steps, 2, refuse_from_now_on)) == [3, 3]
    assert result_of(tmp_path / "refused")["minimum_budget_bytes"] == 1001
    resumed = trained(job(tmp_path / "resumed", accumulate=2, resume=tmp_path / "refused"))
    assert_close(resumed, trained(job(tmp_path / "whole", accumulate=2)))


@pytest.mark.parametrize(
    ("fault", "codes", "words"),
    [(break_down, [1, 1], "Process 1 of 2: ValueError: the cause"), (kill_self, [1, -9], "was killed")],
)
def test_when_one_process_dies_all_stop_and_the_cause_is_named(tmp_path, fault, codes, words):
    assert run_apart(toy(tmp_path), 2, partial(after_steps, 2, fault, rank=1)) == codes
    assert result_of(tmp_path)["status"] == "failed" and words in result_of(tmp_path)["error"]


def test_too_little_data_for_the_processes_is_named(tmp_path):
    assert run_apart(toy(tmp_path, data=partial(Points, 3)), 2) == [2, 2]
    assert "nproc" in result_of(tmp_path)["error"]


@pytest.mark.slow
def test_two_torchrun_agents_run_one_job(tmp_path):
    """Each agent stands for a machine, with a folder of its own."""
    script = tmp_path / "job.py"
    # It leaves as a job's process does: gloo's threads can abort an interpreter that shuts down around them.
    script.write_text(
        "import sys\nfrom tightfit.launcher.jobs.worker import leave\nfrom toy_jobs import run, toy\n"
        "leave(run(toy(sys.argv[1])).exit_code)\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    agents = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", script, tmp_path / f"node{node}"], env=environment)
        for node in range(2)
    ]
    try:
        assert [agent.wait(240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_close(weights(tmp_path / "node0"), trained(toy(tmp_path / "one", accumulate=2)))
    assert result_of(tmp_path / "node0")["hardware"]["processes"] == 2 and not (tmp_path / "node1").exists()


def test_a_checkpoint_passes_through_a_pipeline_and_back(tmp_path):
    job = partial(noisy, model=mlp, optimizer=DECAYING, microbatches=2, save_every=3)
    trained(job(tmp_path / "first", steps=3))
    pipeline = job(tmp_path / "piped", steps=6, resume=tmp_path / "first", memory=memory("gpipe", stages=2))
    assert run_apart(pipeline, 2) == [0, 0]
    assert len(list((tmp_path / "piped" / "checkpoints" / "step-00000006").glob("*.safetensors"))) == 2
    assert_close(trained(job(tmp_path / "last", resume=tmp_path / "piped")), trained(job(tmp_path / "whole")))
