"""A scheduler's signals, sent to a job under submitit's local executor."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("submitit")


@pytest.mark.parametrize(
    ("numbers", "requeued"), [([signal.SIGTERM], False), ([signal.SIGTERM, signal.SIGUSR2], True)], ids=["TERM", "USR2"]
)
def test_a_signalled_job_saves_and_goes_on_without_tripping_fail_fast(launch, numbers, requeued):
    Path("sitecustomize.py").write_text(
        "from tightfit.launcher.jobs import processes\nprocesses.WORKER = 'stub_worker'"
    )
    keys = ("-m", "+model.act=wait", "fail_fast=true", "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), os.environ["PYTHONPATH"]])}
    with subprocess.Popen([sys.executable, "-m", "stub_launch", *keys], env=environment) as launcher:
        try:
            while not Path("pids-0.txt").exists():
                assert launcher.poll() is None
                time.sleep(0.05)
            worker = Path("pids-0.txt").read_text().split()[0]
            task = int(subprocess.check_output(["ps", "-o", "ppid=", "-p", worker]))
            for number in numbers:
                os.kill(task, number)
            assert launcher.wait(120) == 0
        finally:
            launcher.kill()
    assert [json.loads(line)[2] for line in Path("started.txt").read_text().splitlines()] == [False, True]
    assert any("Requeued job" in log.read_text() for log in Path("sweep/.submitit").glob("*/*.out")) == requeued
