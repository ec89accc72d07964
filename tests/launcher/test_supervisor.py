"""However a job ends, it leaves a result and no process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tightfit.launcher.jobs import supervisor
from tightfit.launcher.jobs.folder import claimed

RUN = "hydra.run.dir=run"


def result(folder="run"):
    return json.loads(Path(folder, "result.json").read_text())


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_gone():
    pids = [pid for file in Path().glob("pids-*.txt") for pid in file.read_text().split()]
    assert pids
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True).stdout.split()
    return all(state.startswith("Z") for state in states)


@pytest.fixture
def waiting(launch):
    """Start a launcher of its own, and return once its job is waiting to be stopped."""
    started = []

    def start(*arguments):
        started.append(subprocess.Popen([sys.executable, "-m", "stub_launch", *arguments]))
        wait_for(Path("pids-0.txt").exists)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_reaches_the_job_and_the_launcher_waits_for_its_checkpoint(waiting, number):
    launcher = waiting("+model.act=wait", RUN)
    launcher.send_signal(number)
    assert launcher.wait() == 128 + number
    assert result()["status"] == "interrupted" and Path("run/checkpoints/step-1").exists()
    wait_for(all_gone)


def test_a_job_that_fails_of_a_warning_to_its_helper_is_interrupted(waiting):
    launcher = waiting("+model.act=loses_helper", RUN)
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait() == 128 + signal.SIGUSR1
    assert result()["status"] == "interrupted" and "BrokenPipeError" in result()["error"]


def test_a_killed_launcher_leaves_a_result_and_no_process(waiting):
    launcher = waiting("+model.act=deaf", "nproc=2", RUN)
    wait_for(Path("pids-1.txt").exists)
    launcher.kill()
    wait_for(all_gone)
    assert result()["status"] == "interrupted"


def test_an_interrupted_sweep_continues_without_redoing_finished_jobs(waiting, stubbed):
    launcher = waiting("-m", "+model.act=ok/wait/ok", "seed=0,1,2", "hydra.sweep.dir=sweep")
    launcher.terminate()
    assert launcher.wait() == 143
    assert "not_run" in Path("sweep/summary.csv").read_text()
    Path("started.txt").unlink()
    assert stubbed("resume=sweep").code == 0
    started = [json.loads(line) for line in Path("started.txt").read_text().splitlines()]
    assert started == [["1", "auto", True], ["2", "auto", False]]


def test_one_dead_rank_stops_the_others_and_is_named(stubbed, monkeypatch):
    monkeypatch.setattr(supervisor, "PEER_GRACE", 0.2)
    assert stubbed("+model.act=last_rank_dies", "strategy=gpipe", "stages=2", RUN).code == 1
    assert result()["error"] == "Rank 1 of 2 was killed by SIGTERM."


def test_a_job_that_ignores_its_timeout_is_killed(stubbed, monkeypatch):
    monkeypatch.setattr(supervisor, "TIMEOUT_GRACE", 0.2)
    ran = stubbed("+model.act=deaf", "timeout=0.5s", RUN)
    assert (ran.code, result()["status"]) == (1, "failed") and "timeout=0.5s" in ran.output


def test_a_timeout_is_one_error_that_names_the_checkpoint(stubbed):
    ran = stubbed("+model.act=wait", "timeout=3s", RUN)
    for printed in (ran.output, Path("run/launch.log").read_text()):
        assert printed.count("error:") == 1 and "last words" in printed
        assert "timeout=3s" in printed and "Step 1 is saved" in printed


@pytest.mark.parametrize(
    ("keys", "hinted"), [("model._target_=a.b", True), ("model._target_=a.b data=pydoc", False), ("seed=0", False)]
)
def test_an_own_model_that_fails_on_the_default_data_is_told_of_it(stubbed, keys, hinted):
    ran = stubbed(*keys.split(), "+model.act=fail", RUN)
    assert ran.code == 1 and ("data=pydoc" in ran.output) == ("data=pydoc" in result()["error"]) == hinted


def test_a_run_leaves_its_config_and_log(stubbed):
    assert stubbed("steps=7", "hydra.run.dir=mes résultats/${steps}").code == 0
    assert "steps: 7" in Path("mes résultats/7/.hydra/config.yaml").read_text()
    assert "stub trained" in Path("mes résultats/7/launch.log").read_text()


def test_two_runs_never_share_a_folder(stubbed):
    with claimed(Path("run"), named=False) as first, claimed(Path("run"), named=False) as second:
        assert (first.name, second.name) == ("run", "run-2")
        assert "Another launch is using" in stubbed(RUN).output
    stubbed("strategy=dtr", RUN)
    stubbed("strategy=none", RUN)
    assert (result("run/earlier")["strategy"], result()["strategy"]) == ("dtr", "none")


def test_a_config_error_is_recorded_only_in_a_folder_that_was_named(stubbed):
    assert stubbed("stesp=1").code == 2 and os.listdir() == []
    assert stubbed("stesp=1", RUN).code == 2 and "stesp" in result()["error"]


@pytest.mark.parametrize(
    ("gate", "code", "words"),
    [
        ("expect.peak=700MiB", 0, "measured 700MiB, and the limit is 700MiB"),
        ("expect.peak=699MiB", 4, "measured 700MiB, and the limit is 699MiB"),
        ("expect.loss=1.4", 4, "measured 1.5, and the limit is at most 1.4"),
        ("expect.val_accuracy=50%", 4, "no validation accuracy"),
        ("metrics=[f1] expect.val_f1=70%", 0, "measured 0.701, and the limit is at least 0.7"),
        ("metrics=[f1] expect.val_F1=0.8", 4, "at least 0.8"),
        ("metrics=[mse] expect.val_mse=1.9", 4, "measured 2, and the limit is at most 1.9"),
        ("metrics=[f1] expect.val_loss=0.3", 0, "at most 0.3"),
        ("expect.slowdown=1.5", 4, "measured 1.6, and the limit is at most 1.5"),
        ("expect.slowdown=1.7x", 0, "measured 1.6"),
    ],
)
def test_a_gate_gives_the_measured_value_and_the_limit(stubbed, gate, code, words):
    ran = stubbed("strategy=dtr", "budget=50%", *gate.split(), RUN)
    assert ran.code == result()["exit_code"] == code and words in ran.output
