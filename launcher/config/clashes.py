"""Keys that are each valid, and cannot hold together or mean nothing to the command."""

import os
from pathlib import Path

from tightfit.engine.spec.adapter_folder import PEFT_NAMES, adapter_settings
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.checks import metric_name
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.job import BenchOptions, Generation
from tightfit.engine.spec.keys import from_config, keys_of
from tightfit.engine.spec.options import Hardware
from tightfit.engine.spec.paths import AUTO, checkpoints_to_resume
from tightfit.engine.spec.words import suggest

from .compose import Composed
from .schema import strategy_defaults
from .settings import Config, is_under, uses_adascale

# The gates that each command has a metric for; val_ stands for every validation metric.
GATES = {
    "train": ("peak", "loss", "val_", "slowdown"),
    "verify": ("peak", "slowdown"),
    "bench": ("peak", "slowdown"),
    "plan": ("peak",),
    "run": ("peak", "slowdown"),
    "eval": ("peak", "val_"),
    "predict": ("peak",),
    "export": ("peak",),
}
OF_WEIGHTS = ("eval", "predict", "export")  # the commands that take a run
# What a training job sets, and a command that only looks at the job does without.
_OF_EXPERIMENT = {"eval_every": None, "keep_best": None, "patience": None, "logger": "none", "save_every": None}
_NOT_OF_EVAL = (
    *("steps", "epochs", "invariant_steps", "accumulate", "clip_norm", "param_groups", "optimizer", "scheduler"),
    *("save_every", "eval_every", "keep_best", "patience"),
)
_NOT_OF_PREDICT = (
    *_NOT_OF_EVAL,
    *("metrics", "loss", "logger", "microbatches", "shuffle", "workers", "nproc", "shard", "stages", "compile"),
    *("data.val_path", "data.val_fraction", "data.label", "data.labels", "data.decimal", "data.pack", "data.template"),
    "data.add_tokens",
)
_OF_EXPORT = ("budget", "model.dtype", "spill_dir", "spill_cache", "threads", "timeout", "expect.peak")
_OF_TRAINING_FILES = ("subset", "split", "encoding", "pattern")  # keys of the data
_PREDICTING_DATA = ("chat.load", "preference.load", "table.load", "text.files", "folder.image_folder")
VERIFY_STEPS = 3


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def settle(job: Composed, command: str) -> None:
    """Fit the config to the command and to torchrun's processes, and refuse what clashes."""
    config, before = job.config, dict(job.config)
    _fit_to_command(job, command)
    _settle_processes(config)
    _check_compile(config, command)
    job.templates = {key: written for key, written in job.templates.items() if config.get(key) == before.get(key)}
    from_config(Generation, config["generation"]).check()
    _follow_saved_adapter(job)
    if command not in OF_WEIGHTS:
        _check_adascale(config, job.choices["optimizer"])
    if config["microbatches"] > config["batch_size"]:
        raise ConfigError(
            f"microbatches={config['microbatches']} is more than batch_size={config['batch_size']}, so some would "
            "be empty. Lower microbatches or raise batch_size."
        )
    _check_metrics(config)
    if config["resume"] not in (None, AUTO):
        checkpoints_to_resume(Path(config["resume"]))


def _fit_to_command(job: Composed, command: str) -> None:
    """One job file serves every command, so only a key that was typed is an error where it has no effect."""
    config = job.config
    typed = {setting.key for setting in job.applied if not setting.origin and setting.value is not None}
    for key in typed.intersection(keys_of(BenchOptions)):
        if command != "bench":
            raise ConfigError(f"launch {command} ignores {key}. Remove it, or run launch bench.")
    for gate in config["expect"]:
        is_measured = gate.startswith(GATES[command])
        # The gates that a run was trained under do not hold for its scores on other data.
        if f"expect.{gate}" not in typed and (command in OF_WEIGHTS or not is_measured):
            config["expect"][gate] = None
        elif command != "verify" and not is_measured:
            raise ConfigError(f"launch {command} has no metric for expect.{gate}. Remove it, or run launch train.")
    if command != "train":
        if "resume" in typed:
            raise ConfigError(f"launch {command} starts afresh and ignores resume. Remove it, or run launch train.")
        config["resume"] = None
    if command in ("verify", *OF_WEIGHTS):
        config.update({key: value for key, value in _OF_EXPERIMENT.items() if key not in typed})
    if command == "eval":
        _fit_to_eval(job, typed)
    if command == "predict":
        _fit_to_predict(job, typed)
    if command == "export":
        _fit_to_export(job, typed)
    if command == "verify" and not typed & {"steps", "epochs", "invariant_steps"}:
        config.update(steps=min(config["steps"] or VERIFY_STEPS, VERIFY_STEPS), epochs=None, invariant_steps=None)
    elif "epochs" in typed and "steps" not in typed:
        config["steps"] = None  # or a file's steps would win over the command line
    if under_torchrun() and (command == "verify" or config["expect"]["slowdown"] is not None):
        raise ConfigError("verify and expect.slowdown start a second run, so not under torchrun. Use nproc or stages.")


def _fit_to_eval(job: Composed, typed: set[str]) -> None:
    config = job.config
    if ignored := next((key for key in sorted(typed) if is_under(key, _NOT_OF_EVAL)), None):
        raise ConfigError(f"launch eval trains nothing, and ignores {ignored}. Remove it.")
    if "objective" not in typed:
        config["objective"] = []
    data = config["data"]
    if "data.path" in typed and "val_path" in data and not typed & {"data.val_path", "data.val_fraction"}:
        data.update(val_path=data["path"], val_fraction=None)  # all of the file that was named is scored
        if "path" in job.templates.get("data", {}):
            job.templates["data"]["val_path"] = job.templates["data"]["path"]
        else:
            job.templates.get("data", {}).pop("val_path", None)


def _fit_to_predict(job: Composed, typed: set[str]) -> None:
    data = job.config["data"]
    if ignored := next((key for key in sorted(typed) if is_under(key, _NOT_OF_PREDICT)), None):
        raise ConfigError(f"launch predict trains and scores nothing, and ignores {ignored}. Remove it.")
    if data["_target_"] == "tightfit.engine.data.text.pydoc":  # Its model reads any other text too.
        data.update(_target_="tightfit.engine.data.text.files", path=data.get("path"))
    if data["_target_"].removeprefix("tightfit.engine.data.") not in _PREDICTING_DATA:
        raise ConfigError(
            f"launch predict cannot tell how {data['_target_']} makes a model's input. If data=chat, table, text or "
            "imagefolder makes it in the same way, add that key. Otherwise load this run's weights in Python."
        )
    _without_plan(job.config, typed, "predict")
    data.update({key: None for key in _OF_TRAINING_FILES if key in data and f"data.{key}" not in typed})


def _fit_to_export(job: Composed, typed: set[str]) -> None:
    typed = typed - {"device"} if job.config["device"] == "cpu" else typed
    if ignored := next((key for key in sorted(typed) if not is_under(key, _OF_EXPORT)), None):
        raise ConfigError(f"launch export ignores {ignored}. Remove it. It takes {', '.join(_OF_EXPORT)}.")
    _without_plan(job.config, typed, "export")
    job.config.update(device="cpu", host_budget=None)


def _without_plan(config: Config, typed: set[str], command: str) -> None:
    """It runs in one process and with no plan, whatever the run was trained under."""
    if not any(is_under(key, ["strategy", "slices"]) for key in typed):
        config.update(strategy=strategy_defaults("auto"), slices=None, stages=None)
    if parse_budget(config["budget"]).share is not None:
        if "budget" in typed:
            raise ConfigError(f"A share is a share of what training takes. Give launch {command} a size, as in 2GiB.")
        config["budget"] = "auto"
    if config["strategy"]["name"] == "gpipe" or under_torchrun():
        raise ConfigError(f"launch {command} runs in one process. Use strategy=auto, without torchrun.")
    config.update(nproc=1, shard=False, microbatches=1, objective=[])


def _follow_saved_adapter(job: Composed) -> None:
    """An adapter that is trained further keeps each setting that the job does not give."""
    model, adapter = job.config["model"], job.config["adapter"]
    if str(adapter["_target_"]).startswith("tightfit.") and model.get("pretrained") and model.get("name"):
        saved, given = adapter_settings(model["name"]) or {}, {setting.key for setting in job.applied}
        adapter.update({key: saved[n] for key, n in PEFT_NAMES.items() if n in saved and f"adapter.{key}" not in given})


def _check_metrics(config: Config) -> None:
    known = ["val_loss", "val_accuracy", *(f"val_{metric_name(metric)}" for metric in config["metrics"])]
    # A class of torchmetrics may report several metrics, as val_NAME_0 and val_NAME_1.
    families = tuple(f"val_{metric_name(metric)}_" for metric in config["metrics"] if not isinstance(metric, str))
    named = {f"expect.{name}": name for name, limit in config["expect"].items() if limit is not None}
    named |= {f"objective={name}": name for name in config["objective"]}
    for key, name in named.items():
        if name.startswith("val_") and name not in known and not name.startswith(families):
            raise ConfigError(
                f"{key} names no metric of this job.{suggest(name, known, 0.8)} It reports "
                f"{', '.join(dict.fromkeys(known))}; metrics=[{name.removeprefix('val_')}] would add it."
            )


def _check_compile(config: Config, command: str) -> None:
    if config["compile"] and config["strategy"]["name"] == "gpipe":
        raise ConfigError(
            "strategy=gpipe finds its cuts by watching each call in the model, which compile=true would hide. "
            "Set compile=false, or use nproc with another strategy."
        )
    if config["compile"] and from_config(Hardware, config["hardware"], is_at_hand=command != "plan").is_other_gpu:
        raise ConfigError(
            "compile=true makes kernels for this machine, which say nothing of another's. Plan for another GPU with "
            "compile=false."
        )


def _settle_processes(config: Config) -> None:
    pipeline = config["strategy"]["name"] == "gpipe"
    if pipeline and config["nproc"] > 1:
        raise ConfigError(
            "strategy=gpipe runs a process per stage and takes no nproc. Set nproc=1, and use stages and accumulate."
        )
    if pipeline and config["shard"]:
        raise ConfigError(
            "strategy=gpipe gives each stage its own weights already, and ignores shard. Set shard=false."
        )
    balance = config["strategy"].get("balance")
    if pipeline and isinstance(balance, list):
        if config["stages"] not in (None, len(balance)):
            raise ConfigError(
                f"strategy.balance={balance} describes {len(balance)} stages, but stages={config['stages']}. "
                "Give one count of units per stage."
            )
        config["stages"] = len(balance)
    if under_torchrun():
        key, unset = ("stages", None) if pipeline else ("nproc", 1)
        started = int(os.environ["WORLD_SIZE"])
        if config[key] not in (unset, started):
            raise ConfigError(f"{key}={config[key]}, but torchrun started {started} processes. Leave {key} out.")
        config[key] = started


def _check_adascale(config: Config, optimizer: str) -> None:
    if not uses_adascale(config):
        if config["invariant_steps"] is not None:
            raise ConfigError(
                f"optimizer={optimizer} ignores invariant_steps. Use steps, or choose adascale_sgd or adascale_adam."
            )
    elif config["accumulate"] * config["nproc"] < 2:
        raise ConfigError(
            f"optimizer={optimizer} compares several gradients per step, and accumulate=1 with nproc=1 gives one. "
            "Raise accumulate or nproc to at least 2."
        )
