"""Keys that are each valid, and cannot hold together or mean nothing to the command."""

import os
from pathlib import Path

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import checkpoints_to_resume

from .compose import Composed
from .schema import BENCH_KEYS
from .settings import Config, uses_adascale

# The gates that each command has a figure for.
GATES = {
    "train": ("peak", "loss", "val_accuracy", "slowdown"),
    "verify": ("peak", "slowdown"),
    "bench": ("peak", "slowdown"),
    "plan": ("peak",),
}
VERIFY_STEPS = 3


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def settle(job: Composed, command: str) -> None:
    """Fit the config to the command and to torchrun's processes, and refuse what clashes."""
    _fit_to_command(job, command)
    config = job.config
    _settle_processes(config)
    _check_adascale(config, job.choices["optimizer"])
    _settle_logger(job)
    if config["microbatches"] > config["batch_size"]:
        raise ConfigError(
            f"microbatches={config['microbatches']} is more than batch_size={config['batch_size']}, so some would "
            "be empty. Lower microbatches or raise batch_size."
        )
    if config["resume"] is not None:
        checkpoints_to_resume(Path(config["resume"]))


def _fit_to_command(job: Composed, command: str) -> None:
    """One job file serves every command, so only a key that was typed is an error where it has no effect."""
    config = job.config
    typed = {setting.key for setting in job.applied if not setting.origin and setting.value is not None}
    for key in typed.intersection(BENCH_KEYS):
        if command != "bench":
            raise ConfigError(f"launch {command} ignores {key}. Remove it, or run launch bench.")
    for gate in config["expect"].keys() - GATES[command]:
        if f"expect.{gate}" not in typed:
            config["expect"][gate] = None
        elif command != "verify":
            raise ConfigError(f"launch {command} has no figure for expect.{gate}. Remove it, or run launch train.")
    if command != "train":
        if "resume" in typed:
            raise ConfigError(f"launch {command} starts afresh and ignores resume. Remove it, or run launch train.")
        config["resume"] = None
    if command == "verify" and not typed & {"steps", "epochs", "invariant_steps"}:
        config.update(steps=min(config["steps"] or VERIFY_STEPS, VERIFY_STEPS), epochs=None, invariant_steps=None)
    elif "epochs" in typed and "steps" not in typed:
        config["steps"] = None  # or a file's steps would win over the command line
    if under_torchrun() and (command == "verify" or config["expect"]["slowdown"] is not None):
        raise ConfigError("verify and expect.slowdown start a second run, so not under torchrun. Use nproc or stages.")


def _settle_processes(config: Config) -> None:
    pipeline = config["strategy"]["name"] == "gpipe"
    if pipeline and config["nproc"] > 1:
        raise ConfigError("strategy=gpipe runs a process per stage and takes no nproc. Use stages and accumulate.")
    if pipeline and config["shard"]:
        raise ConfigError("strategy=gpipe gives each stage its own weights already, and ignores shard. Remove shard.")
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


def _settle_logger(job: Composed) -> None:
    """``tensorboard=true`` is another way to write ``logger=tensorboard``. Of the two, a typed one wins."""
    config, typed = job.config, {setting.key for setting in job.applied if not setting.origin}
    if "logger" in typed and "tensorboard" not in typed:
        config["tensorboard"] = False
    elif (
        "tensorboard" in typed
        and "logger" not in typed
        and config["tensorboard"] != (config["logger"] == "tensorboard")
    ):
        config["logger"] = "none"
    if config["tensorboard"] and config["logger"] not in ("none", "tensorboard"):
        raise ConfigError(f"tensorboard=true and logger={config['logger']} name two loggers. Keep one.")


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
