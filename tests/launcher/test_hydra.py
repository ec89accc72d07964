"""Each of Hydra's own settings works or is refused."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

RUN, SWEEP = "hydra.run.dir=run", ("-m", "hydra.sweep.dir=sweep")
NOTES = ("+hydra.callbacks.notes._target_=notes.Notes", "+hydra.callbacks.notes.path=notes.txt")


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    for name in ("frontier_png", "losses_png"):
        monkeypatch.setattr(f"tightfit.launcher.sweeps.report.{name}", lambda rows: b"")


def seen(folder="run"):
    return json.loads(Path(folder, "seen.json").read_text())


def summary():
    with Path("sweep/summary.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_resolver_gives_the_folder_that_the_job_really_gets(stubbed):
    keys = (
        "+model.note=${hydra:runtime.output_dir}/samples",
        "spill_dir=${hydra.run.dir}/spill",
        r"+model.raw='\${x}'",
    )
    assert stubbed(*keys).code == stubbed(*keys).code == 0  # the second gets a suffix
    first, second = sorted(Path("outputs").absolute().glob("*/*"))
    assert stubbed(str(first / ".hydra/config.yaml"), RUN).code == 0
    for folder in (first, second, Path("run").absolute()):
        config = seen(folder)["config"]
        assert (config["model"]["note"], config["spill_dir"]) == (f"{folder}/samples", f"{folder}/spill")
        assert config["model"]["raw"] == "${x}"


def test_each_job_of_a_sweep_has_its_own_values_and_is_found_again(stubbed):
    keys = ("steps=5,6", "seed=${hydra:job.num}", "+model.note=${hydra:runtime.output_dir}", "logger=wandb")
    for _ in range(2):
        assert stubbed(*SWEEP, *keys, "+hydra.job.env_set.MINE=${steps}").code == 0
    job = seen("sweep/1")
    assert (job["config"]["seed"], job["config"]["model"]["note"]) == (1, str(Path("sweep/1").absolute()))
    assert job["environment"] == {"MINE": "6", "WANDB_RUN_GROUP": "sweep"}
    assert len(Path("started.txt").read_text().splitlines()) == 2


def test_override_dirname_names_a_run_and_a_sweeps_jobs(stubbed):
    style = "hydra.job.config.override_dirname.exclude_keys=[seed]"
    assert stubbed("steps=2", "strategy=dtr", "seed=1", style, "hydra.run.dir=${hydra.job.override_dirname}").code == 0
    assert Path("steps=2,strategy=dtr/result.json").exists()
    for _ in range(2):
        assert stubbed(*SWEEP, "seed=3,4", "hydra.sweep.subdir=${hydra.job.override_dirname}").code == 0
    assert seen("sweep/seed=4")["config"]["seed"] == 4 and [row["job"] for row in summary()] == ["0", "1"]
    assert stubbed("-m", "seed=3,4", "hydra.sweep.subdir=same").code == 2


def test_the_launcher_plugins_settings_follow_each_job(launch):
    pytest.importorskip("submitit")
    keys = ("hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=${nproc}", "nproc=2,4")
    jobs = list(yaml.safe_load_all(launch("-m", *keys, "--cfg", "all", "-p", "hydra.launcher").output))
    assert [(job["gpus_per_node"], job["max_num_timeout"]) for job in jobs] == [(2, 20), (4, 20)]
    for key in ("hydra.launcher.tasks_per_node=2", "hydra.launcher.mem_gb=${budget}"):
        ran = launch("-m", *keys, key)
        assert ran.code == 2 and key.partition("=")[0] in ran.output
    assert "Add -m" in launch(keys[0]).output


def test_callbacks_see_each_event_with_the_jobs_own_config(stubbed):
    shutil.copy(Path(__file__).parent / "programs/own_callback.py", "notes.py")
    assert stubbed(*NOTES, "seed=7", RUN).code == stubbed(*NOTES, *SWEEP, "seed=8,9").code == 0
    run, first, second = (str(Path(name).absolute()) for name in ("run", "sweep/0", "sweep/1"))
    assert list(map(json.loads, Path("notes.txt").read_text().splitlines())) == [
        *(["run_start"], ["job_start", 7, run], ["job_end", 1.5], ["run_end"], ["multirun_start"]),
        *(["job_start", 8, first], ["job_end", 1.5], ["job_start", 9, second], ["job_end", 1.5], ["multirun_end"]),
    ]
    ran = stubbed("+hydra.callbacks.a._target_=nowhere.Notes")
    assert ran.code == 2 and "hydra.callbacks" in ran.output and "nowhere" in ran.output


def test_a_preset_can_make_the_command_a_sweep(configs):
    Path("conf/grid").mkdir(parents=True)
    text = "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {optimizer.lr: '0.1,0.2'}}}\n"
    Path("conf/grid/rates.yaml").write_text(text)
    assert [job["optimizer"]["lr"] for job in configs("-cd", "conf", "grid=rates")] == [0.1, 0.2]
    Path("job.yaml").write_text("hydra:\n  job.env_set.A: 1\n  sweeper.params:\n    +model.extra: 1,2\n")
    assert [job["model"]["extra"] for job in configs("-m", "job.yaml")] == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("+model.note=${hydra:job.num}", "${hydra:job.num} has no value"),
        ("+model.note=${hydra:runtime.outptu_dir}", "runtime.output_dir"),
        ("hydra.run.dir=${hydra:runtime.output_dir}/a", "own name"),
        ("hydra.output_subdir=null", ".hydra folder"),
        ("-m hydra.run.dir=run", "with hydra.sweep.dir"),
        ("hydra.sweep.dir=sweep", "with hydra.run.dir"),
        ("+hydra.sweeper.params.seed=1", "sweeps only"),
        ("hydra.job.num=3", "filled in"),
        ("+hydra.colour=red", "nothing reads it"),
        ("~hydra.job.chdir", "hydra.job.chdir"),
        ("hydra.job.env_copy=[NOT_SET_ANYWHERE]", "NOT_SET_ANYWHERE"),
        ("-m optimizer.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("objective=loss", "hydra/sweeper=optuna"),
    ],
)
def test_a_setting_that_can_have_no_effect_is_refused(refusal, arguments, words):
    assert words in refusal(*arguments.split())


def chain(first, link, count):
    lines = [f"a0: {first}", *(f"a{n + 1}: {link.replace('X', f'${{model.a{n}}}')}" for n in range(count))]
    return "model:\n  _target_: a.b\n" + "".join(f"  {line}\n" for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(chain("x" * 100_000, "XX", 30), id="text"),
        pytest.param(chain("x" * 100_000, "X" * 1900, 1), id="one value"),
        pytest.param(chain("''", "XX", 60), id="look-ups"),
        pytest.param(chain("[" + "1000000000," * 500 + "1]", "['X', 'X', 'X']", 30), id="lists"),
        pytest.param("? model" + ".a" * 5000 + "\n: 1\n", id="deep key"),
        pytest.param("model.a: &a " + "x" * 100_000 + "\nmodel.b: [" + "*a," * 5000 + "]\n", id="aliased text"),
    ],
)
def test_a_config_that_explodes_is_refused(refusal, text, monkeypatch):
    monkeypatch.setattr("tightfit.launcher.config.interpolation.MAX_LOOKUPS", 300)
    Path("job.yaml").write_text(text)
    assert "the limit" in refusal("job.yaml")


@pytest.mark.parametrize(
    "argument",
    ["+model" + ".a" * 5000 + "=1", "+model.a=" + "[" * 5000, "+model.a=\"${oc.create:'[&a [1], *a]'}\""],
    ids=["key", "value", "yaml"],
)
def test_an_override_that_explodes_is_refused(refusal, argument):
    assert any(word in refusal(argument) for word in ("the limit", "aliases"))


def test_many_ordinary_interpolations_are_read(configs):
    keys = "".join(f"  key{number}: ${{seed}}\n" for number in range(200))
    Path("job.yaml").write_text(f"seed: 4\nmodel:\n  _target_: a.b\n{keys}")
    assert configs("job.yaml")[0]["model"]["key199"] == 4


@pytest.fixture
def search(stubbed):
    pytest.importorskip("optuna")
    keys = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "metrics=[f1]", "baseline=false")
    return lambda *arguments: stubbed(*SWEEP, *keys, *arguments)


def best():
    return yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())


def test_optuna_maximizes_an_accuracy_and_a_repeated_search_runs_nothing(search, stubbed):
    ran = search("optimizer.lr=interval(0.01,1)", "objective=val_f1")
    assert ran.code == 0, ran.output
    rows = summary()
    top = max(rows, key=lambda row: float(row["val_f1"]))
    assert len({row["optimizer.lr"] for row in rows}) == 4 and f"in job {top['job']}" in ran.output
    assert best()["best_params"] == {"optimizer.lr": float(top["optimizer.lr"])}
    assert stubbed("resume=sweep").code == 0 and len(Path("started.txt").read_text().splitlines()) == 4


def test_a_search_outlives_refused_crashed_and_impossible_trials(search):
    grid = ("hydra/sweeper/sampler=grid", "hydra.sweeper.n_trials=8")
    ran = search(*grid, "budget=10%,50%", "+model.act=ok,fail", "microbatches=1,99")
    assert ran.code == 1 and ran.output.count("Skipped") == 4
    assert sorted(row["status"] for row in summary()) == ["failed", "failed", "infeasible", "ok"]
    assert best()["best_params"] == {"budget": "50%", "+model.act": "ok", "microbatches": 1}


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("objective=val_auroc", "metrics=[auroc]"),
        ("hydra.sweeper.direction=[minimize,maximize]", "for each of"),
        ("optimizer.rl=interval(0,1)", "optimizer.lr"),
    ],
)
def test_a_mistake_in_a_search_is_named_before_any_trial(search, key, words):
    ran = search("seed=1,2", key)
    assert ran.code == 2 and words in ran.output and not Path("started.txt").exists()
