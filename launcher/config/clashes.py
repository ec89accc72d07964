"""Keys that are each valid, and cannot hold together or mean nothing to the command."""

import os
from pathlib import Path

from tightfit.engine.spec.checks import metric_name
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.job import BenchOptions
from tightfit.engine.spec.keys import keys_of
from tightfit.engine.spec.paths import AUTO, checkpoints_to_resume
from tightfit.engine.spec.words import suggest

from .compose import Composed
from .settings import Config, is_under, uses_adascale

# The gates that each command has a metric for; val_ stands for every validation metric.
GATES = {
    "train": ("peak", "loss", "val_", "slowdown"),
    "verify": ("peak", "slowdown"),
    "bench": ("peak", "slowdown"),
    "plan": ("peak",),
    "eval": ("peak", "val_"),
}
# What a training job sets, and a command that only looks at the job does without.
_OF_EXPERIMENT = {"eval_every": None, "keep_best": None, "patience": None, "logger": "none", "save_every": None}
_NOT_OF_EVAL = (
    *("steps", "epochs", "invariant_steps", "accumulate", "clip_norm", "param_groups", "optimizer", "scheduler"),
    *("save_every", "eval_every", "keep_best", "patience"),
)
VERIFY_STEPS = 3


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def settle(job: Composed, command: str) -> None:
    """Fit the config to the command and to torchrun's processes, and refuse what clashes."""
    config, before = job.config, dict(job.config)
    _fit_to_command(job, command)
    _settle_processes(config)
    job.templates = {key: written for key, written in job.templates.items() if config.get(key) == before.get(key)}
    if command != "eval":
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
        if f"expect.{gate}" not in typed and (command == "eval" or not is_measured):
            config["expect"][gate] = None
        elif command != "verify" and not is_measured:
            raise ConfigError(f"launch {command} has no metric for expect.{gate}. Remove it, or run launch train.")
    if command != "train":
        if "resume" in typed:
            raise ConfigError(f"launch {command} starts afresh and ignores resume. Remove it, or run launch train.")
        config["resume"] = None
    if command in ("verify", "eval"):
        config.update({key: value for key, value in _OF_EXPERIMENT.items() if key not in typed})
    if command == "eval":
        _fit_to_eval(job, typed)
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
