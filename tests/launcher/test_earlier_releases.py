"""What earlier releases of ``launch`` wrote still opens. Each fixture is a sweep of one job that one of them ran."""

import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tightfit.launcher.config.upgrade import upgraded_config
from tightfit.launcher.jobs.spec import JobSpec

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["format1_sweep", "format2_sweep"])
def sweep(launch, request):
    return shutil.copytree(FIXTURES / request.param, Path("sweep"))


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_its_run_resumes_to_the_weights_that_it_reached_itself(launch, sweep):
    ran = launch("resume=sweep/0", "logger=none", "hydra.run.dir=run")
    assert ran.code == 0 and "Resuming after step 2" in ran.output and "will differ" not in ran.output, ran.output
    assert losses("run") == pytest.approx(losses("sweep/0"), rel=1e-5)
    ours, theirs = (load_file(f"{folder}/weights/model.safetensors") for folder in ("run", "sweep/0"))
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-7)


def test_its_sweep_continues_without_redoing_a_finished_job(stubbed, sweep):
    loss = losses("sweep/0")[-1]
    ran = stubbed("resume=sweep")
    assert ran.code == 0 and "1 finished earlier" in ran.output and not Path("started.txt").exists()
    assert str(loss) in Path("sweep/summary.csv").read_text() and not Path("sweep/1").exists()


def test_a_stored_key_that_is_gone_keeps_its_meaning(configs):
    [config] = configs(f"resume={FIXTURES / 'format2_sweep/0'}")
    assert config["logger"] == "tensorboard" and "tensorboard" not in config


def test_every_target_that_its_options_name_still_imports():
    names = (FIXTURES / "format1_targets.txt").read_text().split()
    assert len(names) > 25 and all(callable(pkgutil.resolve_name(name)) for name in names)


@pytest.mark.parametrize(
    ("data", "gained", "earlier"),
    [
        ("chat", ["label"], {}),
        ("table", [], {}),
        ("text", ["text", "val_path", "subset", "split", "encoding"], {"pattern": "*.txt", "val_fraction": 0.01}),
    ],
)
def test_its_fine_tuning_options_become_todays(configs, data, gained, earlier):
    [today] = configs("model=hf", "model.name=any", "adapter=lora", f"data={data}", "data.path=/rows.txt")
    stored = {"tensorboard": False, "save_every": None, "dry_run": False}
    for group in ("data", "adapter"):
        keys = (key for key in today[group] if key not in gained)
        stored[group] = {"suits" if key.endswith("_defaults") else key: today[group][key] for key in keys}
    stored["data"] |= earlier | ({} if data == "text" else {"suits": {}})
    assert all(upgraded_config(stored)[group] == today[group] for group in ("data", "adapter"))


def test_a_job_whose_task_and_context_it_wrote_out_is_still_the_same_job(configs):
    [today] = configs("model=hf", "model.name=any", "data=chat")
    [then], [other] = (
        configs("model=hf", "model.name=any", "data=chat", "model.task=causal_lm", f"model.context={context}")
        for context in (512, 256)
    )
    ours, stored, shorter = (JobSpec("train", "hf", config).identity() for config in (today, then, other))
    assert ours == stored != shorter
