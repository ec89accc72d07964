"""A folder's job starts, continues or is left alone, and a user's files in it are never lost."""

import json
import os
from pathlib import Path

import pytest

from tightfit.engine.saving.replacing import replace_folder
from tightfit.engine.spec.paths import replace_text
from tightfit.launcher.jobs.folder import claimed

RUN = "hydra.run.dir=run"


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def continued():
    return [json.loads(line)[2] for line in Path("started.txt").read_text().splitlines()]


def test_resume_auto_starts_then_continues_then_leaves_the_job_alone(stubbed):
    assert stubbed("resume=auto", "+model.act=fail", RUN).code == 1
    Path("run/checkpoints/step-00000002").mkdir(parents=True)
    assert stubbed("resume=auto", "+model.act=ok", "seed=5", RUN).code == 0
    ran = stubbed("resume=auto", RUN)
    assert ran.code == 0 and "is finished" in ran.output
    assert stubbed("resume=auto", "steps=9", RUN).code == 0
    assert continued() == [False, True, True] and "seed: 5" in Path("run/.hydra/config.yaml").read_text()


def test_resume_auto_says_when_its_folder_is_always_new(stubbed):
    assert "hydra.run.dir" in stubbed("resume=auto").output
    assert "hydra.sweep.dir" in stubbed("-m", "resume=auto").output


def test_resume_auto_repeats_a_command_that_removes_a_key(stubbed):
    assert stubbed("resume=auto", "~optimizer.fused", RUN).code == 0
    assert "is finished" in stubbed("resume=auto", "~optimizer.fused", RUN).output


def test_another_command_leaves_the_folder_of_resume_auto_alone(stubbed):
    write("job.yaml", "resume: auto\nhydra.run.dir: run\n")
    assert stubbed("job.yaml").code == stubbed("plan", "job.yaml").code == 0
    ran = stubbed("plan", "job.yaml", RUN)
    assert ran.code == 2 and "would take its place" in ran.output
    assert "is finished" in stubbed("job.yaml").output


def test_a_saved_job_takes_another_count_of_processes(stubbed, configs, monkeypatch):
    assert stubbed("nproc=2", "optimizer=adascale_sgd", RUN).code == 0
    write("run/weights/model.safetensors")
    Path("run/checkpoints/step-00000002").mkdir(parents=True)
    assert configs("eval", "run", "nproc=1")[0]["nproc"] == 1
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert configs("resume=run")[0]["nproc"] == 3


def test_a_sweep_leaves_a_job_that_is_still_running_elsewhere_alone(stubbed):
    sweep = ("-m", "+model.act=fail", "hydra.sweep.dir=sweep")
    stubbed(*sweep)
    with claimed(Path("sweep/0"), named=True):
        ran = stubbed(*sweep)
    assert ran.code == 1 and "Another launch is using" in ran.output and continued() == [False]


@pytest.mark.parametrize("name", ["metrics.jsonl", "result.json", "weights/model.safetensors", ".hydra/config.yaml"])
def test_a_file_of_the_users_with_one_of_a_runs_names_is_refused(stubbed, name):
    file = write(f"run/{name}")
    assert stubbed("stesp=1", RUN).code == 2
    ran = stubbed(RUN)
    assert ran.code == 2 and name.removesuffix("/config.yaml") in ran.output and file.read_text() == "mine"


def test_a_users_other_files_stay_where_they_are(stubbed):
    files = [write("run/weights/pretrained.pt"), write("run/checkpoints/notes.txt")]
    assert stubbed(RUN).code == 0
    write("new/second/adapter_model.safetensors")
    replace_folder(Path("new"), Path("run/weights"))
    files.append(write("run/weights/my_config.json"))
    assert stubbed(RUN).code == 0
    assert all(file.exists() for file in files) and not Path("run/weights/second").exists()
    assert Path("run/earlier/weights/second/adapter_model.safetensors").exists()


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "sweep.json"])
def test_a_sweep_does_not_overwrite_a_users_report(stubbed, name):
    file = write(f"sweep/{name}")
    assert stubbed("-m", "hydra.sweep.dir=sweep").code == 2
    stubbed("hydra.run.dir=sweep/0")
    assert stubbed("report", "sweep").code == 2 and file.read_text() == "mine"


def test_a_file_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    flushed, path = [], tmp_path / "result.json"
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append((os.fstat(descriptor).st_ino, path.exists())))
    replace_text(path, "{}")
    assert flushed == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.fixture
def trained(stubbed):
    keys = ("seed=3", "+data.path=a.csv", "+data.val_path=b.csv", "keep_best=val_loss", "logger=wandb", "expect.loss=9")
    assert stubbed(*keys, RUN).code == 0
    write("run/weights/model.safetensors")
    write("run/best/model.safetensors")


@pytest.mark.parametrize(("named", "weights"), [("run", "run/weights"), ("run/best", "run/best")])
def test_eval_takes_the_saved_job_and_scores_the_named_data(trained, stubbed, named, weights):
    assert stubbed("eval", named, "data.path=c.csv", "hydra.run.dir=scores").code == 0
    order = json.loads(Path("scores/seen.json").read_text())
    config = order["config"]
    assert (order["command"], order["weights"]) == ("eval", str(Path(weights).absolute()))
    assert (config["seed"], config["data"]["val_path"], config["logger"]) == (3, "c.csv", "none")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("eval", "needs the folder"),
        ("eval nowhere", "not a folder"),
        ("eval .", "no saved weights"),
        ("eval run steps=3", "ignores steps"),
        ("eval run hydra.run.dir=run", "a run of its own"),
    ],
)
def test_a_mistake_in_eval_is_named(trained, refusal, arguments, words):
    assert words in refusal(*arguments.split())
