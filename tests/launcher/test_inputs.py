"""A result is not passed off as new after the code or the data that gave it has changed."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from tightfit.launcher.jobs.inputs import Inputs, changed_inputs

SWEEP = ("-m", "hydra.sweep.dir=sweep")


def write(name, text="old"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (10**9, 10**9))  # so that only the contents tell


def record(run, build=lambda: None, during=lambda: None, **option):
    Path(run, ".hydra").mkdir(parents=True, exist_ok=True)
    inputs = Inputs(Path(run).absolute(), Path.cwd())
    inputs.watching(build, option)()
    during()
    inputs.finish()


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("mine.py", ["mine.py"]),
        ("opened.csv", ["opened.csv"]),
        ("images/cat/1.png", ["images"]),
        ("images/cat/2.png", ["images"]),
        ("vocabulary.txt", ["vocabulary.txt"]),
        ("images/.DS_Store", []),
        ("samples/1.png", []),
        ("notes.txt", []),
    ],
)
def test_the_code_and_the_data_are_followed_and_nothing_else(launch, monkeypatch, file, changed):
    for name in ("opened.csv", "images/cat/1.png", "vocabulary.txt", "samples/0.png", "notes.txt"):
        write(name)
    write("mine.py", "open('opened.csv').close()")
    monkeypatch.syspath_prepend(".")
    option = {"root": "images", "more": ["vocabulary.txt"], "separator": "/", "output": "samples"}
    record("run", lambda: importlib.import_module("mine"), lambda: write("samples/0.png", "drawn"), **option)
    del sys.modules["mine"]
    write(file, "new")
    assert changed_inputs(Path("run"), Path.cwd(), {}) == changed


def test_a_sweep_runs_a_finished_job_again_after_its_data_changed(stubbed):
    write("rows.csv")
    stubbed(*SWEEP, "seed=0,1")
    for job in ("sweep/0", "sweep/1"):
        record(job, path="rows.csv")
    assert "2 finished earlier" in stubbed(*SWEEP, "seed=0,1").output
    write("rows.csv", "new")
    ran = stubbed(*SWEEP, "seed=0")
    assert "Job 0 runs again, since rows.csv changed" in ran.output and Path("sweep/0/earlier/result.json").exists()
    assert "job 1 is from before rows.csv changed" in ran.output
    assert len(Path("started.txt").read_text().splitlines()) == 3


def test_a_resume_is_warned_of_a_changed_file(stubbed):
    write("rows.csv")
    stubbed("resume=auto", "hydra.run.dir=run")
    record("run", path="rows.csv")
    Path("run/checkpoints/step-00000002").mkdir(parents=True)
    assert "warning" not in stubbed("resume=run").output
    write("rows.csv", "new")
    for keys in (["resume=run"], ["resume=auto", "hydra.run.dir=run"]):
        assert "warning: rows.csv changed" in stubbed(*keys).output


def test_a_project_that_lies_in_a_place_of_the_system_is_followed(launch, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd().parent))  # as on a cluster's scratch disk
    write("opened.csv")
    record("run", Path("opened.csv").read_text)
    write("opened.csv", "new")
    assert changed_inputs(Path("run"), Path.cwd(), {}) == ["opened.csv"]
