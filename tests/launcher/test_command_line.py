"""What is typed becomes the config that was meant, or one clear message."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from tightfit.engine.spec.options import STRATEGIES, Strategy
from tightfit.launcher.config.settings import GROUPS, flatten


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("strategy=ofload", "Did you mean offload?"),
        ("strategy=offload +slcies=2", "Did you mean slices?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("strategy=dtr strategy.heuristc=lru", "Did you mean strategy.heuristic?"),
        ("strategy=offload slices=0", "slices=0 must be a whole number"),
        ("save_every=0", "whole number of at least 1"),
        ("save_every=soon", "a time such as 15m"),
        ("steps=true", "steps=true must be a whole number"),
        ("steps=", "has no value"),
        ("steps=1.000", "1 or 1000"),
        ("strategy=dtr slices=4", "choose strategy=offload"),
        ("strategy=dtr strategy.solver=syn", "choose strategy=region"),
        ("-m strategy=none,dtr slices=2,3", "ignores slices"),
        ("optimizer.momentum=0.9", "optimizer=adamw has no key optimizer.momentum"),
        ("model.layers=many", "model.layers=many must be a number"),
        ("batch_size=2 microbatches=5", "Lower microbatches"),
        ("optimizer=adascale_sgd", "accumulate or nproc"),
        ("invariant_steps=5", "adascale_sgd"),
        ("strategy=gpipe stages=3 strategy.balance=[4,2]", "2 stages, but stages=3"),
        ("budget=4000", "needs a unit"),
        ("-m budget=1,5GB", "comma"),
        ("-m optimizer.lr=0,001", "comma"),
        ("budget=50%,60%", "Add -m"),
        ("budget=2 GiB", "quote the value"),
        ("-m seed=range(0,1000000000)", "more than 1000 jobs"),
        ("-m seed=range(40) steps=range(1,40)", "more than 1000 jobs"),
        ("seed=${nothing}", "nothing"),
        ("trian", "Did you mean train?"),
        ("--steps=3", "steps=VALUE"),
        ("n_reps=3", "launch bench"),
        ("plan expect.loss=1", "launch train"),
        ("model=mlp", "--config-dir DIR, where DIR holds model/mlp.yaml"),
        ("metrics=[acuracy]", "Did you mean accuracy?"),
        ("metrics=[f1,F1]", "val_f1 twice"),
        ("expect.val_f1=0.5", "metrics=[f1]"),
        ("param_groups=[{lr:0}]", "`match`"),
        ("param_groups=[{match:a,lr:-1}]", "param_groups.0.lr=-1"),
        ("tensorboard=true", "logger=tensorboard"),
        ("--resolve", "Remove it"),
        ("strategy=gpipe shard=true", "Set shard=false"),
        ("strategy=gpipe compile=true", "Set compile=false"),
        ("plan hardware.gpu=t4 compile=true", "with compile=false"),
        ("adapter.r=4", "adapter=lora"),
        ("resume=nowhere", "not a folder"),
        ("--config-dir nowhere", "not a folder"),
    ],
)
def test_a_mistake_is_named_with_its_fix(refusal, arguments, words):
    assert words in refusal(*arguments.split())


def test_flags_and_overrides_come_in_any_order(configs):
    jobs = configs("steps=1", "-m", "seed=1,2", "train", "batch_size=3")
    assert [(job["steps"], job["seed"], job["batch_size"]) for job in jobs] == [(1, 1, 3), (1, 2, 3)]


def test_a_swept_key_applies_to_the_options_that_use_it(configs):
    jobs = configs("-m", "strategy=none,offload", "slices=2,3")
    assert [(job["strategy"]["name"], job["slices"]) for job in jobs] == [
        ("none", None),
        ("offload", 2),
        ("offload", 3),
    ]
    jobs = configs("-m", "optimizer=adam,sgd", "optimizer.momentum=0.5,0.9")
    assert [job["optimizer"].get("momentum") for job in jobs] == [None, 0.5, 0.9]


@pytest.mark.parametrize("name", ["données (old)", "a=b", "007"])
def test_a_path_needs_no_quotes(configs, name):
    assert configs(f"spill_dir={name}")[0]["spill_dir"] == str(Path.cwd() / name)


def test_every_option_of_a_strategy_has_a_key_with_the_engines_default(configs):
    offered = {}
    for job in configs("-m", "strategy=glob(*)"):
        offered |= job["strategy"] | {"name": "auto", "slices": job["slices"], "stages": job["stages"]}
    assert offered == asdict(Strategy())


def test_every_option_is_listed_with_a_description_and_can_be_chosen(launch, configs):
    listed = launch("list").output.splitlines()
    for group in GROUPS:
        lines = [line for line in listed if line.startswith(f"{group}=")]
        assert lines and all(len(line.split()) > 2 for line in lines)
        if group not in ("model", "data"):  # these are many, and have tests of their own
            assert len(configs("-m", f"{group}=glob(*)", "accumulate=2")) == len(lines)
    assert all(name in launch("--help").output for name in STRATEGIES)


def test_the_launcher_never_imports_torch(tmp_path):
    code = (
        "import sys; from tightfit.launcher import cli; from tightfit.launcher.sweeps import report;"
        "cli.main(['--cfg', 'job']); cli.main(['list']); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).returncode == 0


def test_torchrun_sets_the_count_of_processes(configs, refusal, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert configs("optimizer=adascale_sgd")[0]["nproc"] == 4
    assert configs("strategy=gpipe")[0]["stages"] == 4
    assert "torchrun started 4" in refusal("nproc=2")


@pytest.fixture
def saved_run(stubbed):
    keys = ("model=cnn", "optimizer=sgd", "optimizer.momentum=0.5", "batch_size=3", "strategy=dtr", "budget=50%")
    assert stubbed(*keys, "hydra.run.dir=run").code == 0
    Path("run/checkpoints/step-00000002").mkdir(parents=True)
    return yaml.safe_load(Path("run/.hydra/config.yaml").read_text()) | {"resume": str(Path("run").absolute())}


@pytest.mark.parametrize(
    ("typed", "changed"),
    [
        ("steps=4 optimizer.lr=1e-4", {"steps": 4, "optimizer.lr": 1e-4}),
        ("batch_size=8 +data.extra=1", {"batch_size": 8, "data.extra": 1}),
        ("optimizer=sgd", {}),
        ("scheduler=step", {"scheduler.every": 30}),
    ],
)
def test_resume_puts_the_typed_keys_on_the_saved_job(saved_run, configs, typed, changed):
    [config] = map(flatten, configs("resume=run", *typed.split()))
    kept = {key: value for key, value in flatten(saved_run).items() if not isinstance(value, dict)}
    if "scheduler" in typed:
        del kept["scheduler._target_"]
    assert {key: config[key] for key in kept | changed} == kept | changed


@pytest.mark.parametrize("typed", ["model=cnn", "data=pydoc", "+model._target_=a.b", "-cd conf preset=mine"])
def test_resume_leaves_a_job_that_the_command_names_alone(saved_run, configs, typed):
    Path("conf/preset").mkdir(parents=True)
    Path("conf/preset/mine.yaml").write_text("# @package _global_\nseed: 5\n")
    [afresh] = configs(*typed.split())
    assert configs("resume=run", *typed.split()) == [afresh | {"resume": saved_run["resume"]}]
