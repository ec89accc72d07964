"""The launcher over the real engine. Each job imports torch, so there are few."""

import json
import tomllib
from pathlib import Path

import pytest

import tightfit.launcher

JOB = """\
model: {_target_: own_code.model, width: 6}
data: {_target_: own_code.data}
steps: 2
threads: 1
device: cpu
"""


@pytest.fixture
def job(launch):
    Path("job.yaml").write_text(JOB)
    return lambda *arguments: launch("job.yaml", *arguments)


def test_verify_passes_offload_on_a_users_own_model(job):
    ran = job("verify", "strategy=offload", "slices=2")
    assert ran.code == 0 and "ok   weights and buffers: 6 tensors compared bit for bit" in ran.output


def test_nproc_starts_the_ranks_with_hydras_directory_and_logging(job):
    hydra = ("hydra.run.dir=run", "hydra.job.chdir=true", "hydra.verbose=own_code")
    ran = job("strategy=none", "nproc=2", "optimizer=adascale_sgd", *hydra)
    assert ran.code == 0, ran.output
    assert Path("run/launch.log").read_text().count(f"[own_code][DEBUG] - built in {Path('run').absolute()}") == 2
    assert json.loads(Path("run/result.json").read_text())["hardware"]["processes"] == 2
    assert "gain" in Path("run/metrics.jsonl").read_text()


def test_a_sweep_runs_through_submitit_and_outlives_a_bad_job(job):
    pytest.importorskip("submitit")
    targets = "data._target_=own_code.nothing,own_code.data"
    ran = job("-m", "strategy=none", targets, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep")
    assert ran.code == 1 and "own_code has no nothing" in ran.output
    assert [json.loads(Path(f"sweep/{n}/result.json").read_text())["exit_code"] for n in (0, 1)] == [2, 0]
    assert Path("sweep/report.html").exists()


def test_every_folder_of_the_launcher_is_packaged():
    root = Path(tightfit.launcher.__file__).parent
    packages = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert {f"tightfit.launcher.{file.parent.name}" for file in root.glob("*/__init__.py")} <= set(packages["packages"])


def test_resume_alone_repeats_the_job_and_another_job_is_warned(job, launch):
    keys = ("optimizer=sgd", "+loss.weight=[1,2]", "save_every=1")
    assert job(*keys, "optimizer.momentum=0.5", "hydra.run.dir=run").code == 0
    ran = launch("resume=run", "steps=3", "hydra.run.dir=longer")
    assert ran.code == 0 and "will differ" not in ran.output
    ran = job(*keys, "steps=1", "resume=run/checkpoints/step-00000001", "hydra.run.dir=run")
    assert "optimizer.momentum was 0.5" in ran.output
    assert json.loads(Path("run/earlier/result.json").read_text())["steps"] == 2
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001"]
    assert Path("run/earlier/checkpoints/step-00000002").is_dir()
