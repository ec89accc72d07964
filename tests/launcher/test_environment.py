"""A value from the environment reaches the job, and nothing that is stored or printed."""

import json
import os
import pickle
from pathlib import Path

import pytest

from tightfit.engine.spec import environment
from tightfit.launcher.jobs.spec import JobSpec
from tightfit.launcher.sweeps.remote import RemoteTasks
from tightfit.launcher.sweeps.task import Task

TOKEN = "not-a-real-token-0815"
CODE = """
import os, own_code

def data(url, count):
    assert url == "https://host/?key=" + os.environ["TOKEN"] and count == 32
    print("fetching", url)
    return own_code.data()
"""
JOB = """
model: {_target_: own_code.model}
data:
  _target_: fetch.data
  url: https://host/?key=${oc.env:TOKEN}
  count: ${oc.decode:${oc.env:COUNT}}
steps: 1
threads: 1
strategy: none
"""


@pytest.fixture(autouse=True)
def job(launch, monkeypatch):
    monkeypatch.setattr(environment, "_values", {})
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("COUNT", "32")
    Path("job.yaml").write_text(JOB)
    Path("fetch.py").write_text(CODE)


def holders(value=TOKEN):
    files = (file for file in Path().rglob("*") if file.is_file() and file.name != "seen.json")  # the stub's
    return [str(file) for file in files if value.encode() in file.read_bytes()]


def test_a_run_stores_the_variables_name_and_a_resume_reads_it_again(launch, monkeypatch):
    ran = launch("job.yaml", "logger=tensorboard", "hydra.run.dir=run")
    assert ran.code == 0 and "fetching https://host/?key=${TOKEN}" in ran.output and holders() == []
    monkeypatch.setenv("TOKEN", "another-token")
    ran = launch("resume=run", "steps=2", "logger=none", "hydra.run.dir=longer")
    assert ran.code == 0 and "the environment gave data.url another value" in ran.output
    assert holders("another-token") == []
    monkeypatch.delenv("TOKEN")
    ran = launch("resume=run")
    assert ran.code == 2 and "TOKEN" in ran.output


@pytest.mark.parametrize("key", ["seed", "device", "budget"])
def test_a_value_that_is_refused_is_not_repeated(stubbed, key):
    ran = stubbed(f"{key}=${{oc.env:TOKEN}}", "hydra.run.dir=run")
    assert ran.code == 2 and "${TOKEN}" in ran.output and TOKEN not in ran.output and holders() == []


def test_a_key_that_copies_the_value_is_kept_as_written_too(configs):
    [config] = configs("job.yaml", "+model.note=${data.url}", "seed=${oc.env:COUNT}", "+model.steps=${steps}")
    assert (config["model"]["note"], config["seed"], config["model"]["steps"]) == ("${data.url}", "${oc.env:COUNT}", 1)


def test_another_value_is_another_job_of_a_sweep(stubbed, monkeypatch):
    for count in ("32", "32", "64"):
        monkeypatch.setenv("COUNT", count)
        assert stubbed("-m", "job.yaml", "hydra.sweep.dir=sweep").code == 0
    assert len(Path("started.txt").read_text().splitlines()) == 2 and holders() == []


def test_a_task_for_a_scheduler_names_the_variable(monkeypatch):
    environment.note("TOKEN")
    pickled = pickle.dumps(RemoteTasks({0: Task(JobSpec("train", "", {"url": f"a/{TOKEN}"}), None)}, Path(), None))
    monkeypatch.setenv("TOKEN", "on-the-node")
    assert TOKEN.encode() not in pickled and pickle.loads(pickled).tasks[0].spec.config == {"url": "a/on-the-node"}


def test_submitit_stores_no_value(stubbed, monkeypatch):
    pytest.importorskip("submitit")
    Path("sitecustomize.py").write_text("from tightfit.launcher.jobs import processes as p\np.WORKER = 'stub_worker'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.getcwd(), os.environ["PYTHONPATH"]]))
    keys = ("hydra/launcher=submitit_local", "hydra.job.env_copy=[TOKEN]", "hydra.sweep.dir=sweep")
    assert stubbed("-m", "job.yaml", *keys).code == 0 and holders() == []
    assert json.loads(Path("sweep/0/seen.json").read_text())["config"]["data"]["url"].endswith(TOKEN)


def test_a_resume_has_the_environment_that_the_job_was_given(stubbed):
    keys = ("+hydra.job.env_set.MINE=${seed}", "hydra.job.env_copy=[TOKEN]", "seed=4")
    assert stubbed(*keys, "hydra.run.dir=run").code == 0
    Path("run/checkpoints/step-00000002").mkdir(parents=True)
    assert stubbed("resume=run", "hydra.run.dir=longer").code == 0 and holders() == []
    variables = json.loads(Path("longer/seen.json").read_text())["hydra"]["job"]["env_set"]
    assert variables == {"MINE": "4", "TOKEN": TOKEN}
