"""Hydra's own settings, the ``hydra`` node: refuse those that can have no effect, and resolve the rest for one job.

Hydra composes the node before the job's keys are applied, so what it fills in from them is filled in here instead.
"""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import RUN_FOLDER, SWEEP_FOLDER, user_path

from .catalog import Catalog, quote
from .interpolation import escaped, resolve
from .settings import Config, Setting, flatten, is_under

# Mappings that take any key, so that a job file needs no plus to add one.
OPEN_KEYS = (
    *("hydra.callbacks", "hydra.job.env_set", "hydra.hydra_logging", "hydra.job_logging", "hydra.sweeper.params"),
    "hydra.launcher.additional_parameters",
)
_USED = (
    *OPEN_KEYS,
    *("hydra.mode", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir", "hydra.sweeper.max_batch_size"),
    *("hydra.verbose", "hydra.job.name", "hydra.job.chdir", "hydra.job.env_copy"),
    *(f"hydra.job.config.override_dirname.{name}" for name in ("kv_sep", "item_sep", "exclude_keys")),
)
_FILLED_IN = (
    *("hydra.runtime", "hydra.overrides"),
    *(f"hydra.job.{name}" for name in ("override_dirname", "config_name", "num", "id")),
)
_WHY_NOT = {
    "hydra.output_subdir": "resume, eval and report read each run's .hydra folder",
    "hydra.searchpath": "folders of options are added with --config-dir DIR",
    "hydra.help": "launch prints its own help",
    "hydra.hydra_help": "launch prints its own help",
} | dict.fromkeys(_FILLED_IN, "it is filled in for each job")


@dataclass(frozen=True)
class Place:
    """Where a job stands in its command."""

    number: int | None = None  # among a sweep's combinations; None in a single run
    config_name: str = "config"


def is_plugin(node: Config | DictConfig | None) -> bool:
    """Whether a ``hydra.launcher`` or ``hydra.sweeper`` is another than Hydra's basic one."""
    return node is not None and not str(node.get("_target_")).startswith("hydra._internal.core_plugins.")


def unresolved_node(composed: DictConfig, settings: list[Setting], place: Place, catalog: Catalog) -> Config:
    """The node as the job's keys see it. It lacks what does not apply, and logging that was left as it comes."""
    node: Any = OmegaConf.to_container(composed.hydra, enum_to_str=True)
    stock: Any = OmegaConf.to_container(catalog.compose([], root=None).hydra, enum_to_str=True)
    _refuse_unused(node, stock, settings)
    job = node["job"]
    job["env_set"] |= {name: f"${{oc.env:{name}}}" for name in job["env_copy"]}  # Hydra has put their values there
    for name in ("hydra_logging", "job_logging"):
        if node[name] == stock[name] and not node["verbose"]:
            del node[name]
    if node["sweep"]["subdir"] == stock["sweep"]["subdir"]:
        del node["sweep"]["subdir"]
    for name in (
        "help",
        "hydra_help",
        "env",
        *(("sweep", "launcher", "sweeper") if place.number is None else ("run",)),
    ):
        del node[name]
    del job["num"], job["id"]
    if place.number is not None:
        job["num"] = place.number
        if not is_plugin(node["launcher"]):  # a scheduler's id is not known until the job is submitted
            job["id"] = str(place.number)
        node["sweeper"]["params"] = None  # they have become overrides
    node["mode"] = "RUN" if place.number is None else "MULTIRUN"
    node["runtime"] |= escaped({"cwd": os.getcwd(), "output_dir": RUN_FOLDER})
    node["overrides"] = escaped(node["overrides"])
    job["config_name"] = escaped(place.config_name)
    return node


def record_overrides(node: Config, typed: list[Setting], choices: dict[str, str]) -> None:
    lines = {s.key: str(s) if s.prefix == "~" else f"{s.prefix}{s.key}={s.text or quote(s.value)}" for s in typed}
    style = node["job"]["config"]["override_dirname"]
    named = sorted(line for key, line in lines.items() if key not in style["exclude_keys"])
    node["job"]["override_dirname"] = escaped(style["item_sep"].join(named).replace("=", style["kv_sep"]))
    node["overrides"]["task"] = escaped(list(lines.values()))
    node["runtime"]["choices"] |= choices


def folder_key(node: Config) -> str:
    return "run" if "run" in node else "sweep"


def with_pending_folder(node: Config) -> Config:
    """A folder's name is final only once the folder is claimed, so until then a mark stands for it."""
    key = folder_key(node)
    return node | {key: node[key] | {"dir": escaped(RUN_FOLDER if key == "run" else SWEEP_FOLDER)}}


def resolved_folder(node: Config, config: Config) -> Path:
    """The name can interpolate any key, as in ``hydra.run.dir=runs/${strategy.name}``."""
    key = f"hydra.{folder_key(node)}.dir"
    name = str(resolve({**escaped(config), "hydra": node}, key)[key])
    if RUN_FOLDER in name or SWEEP_FOLDER in name:
        raise ConfigError(f"{key} is made from the folder's own name. Build it from other keys.")
    return user_path(name).absolute()


def resolved_node(node: Config, config: Config, composed: DictConfig) -> Config:
    node = resolve({**escaped(config), "hydra": with_pending_folder(node)}, "hydra")["hydra"]
    if is_plugin(node.get("launcher")):
        _check_launcher(node["launcher"], composed)
    return node


def _check_launcher(launcher: Config, composed: DictConfig) -> None:
    typed = copy.deepcopy(composed.hydra.launcher)  # it has the plugin's types, which an interpolation gets past
    for key, value in launcher.items():
        try:
            typed[key] = escaped(value)
        except OmegaConfBaseException as error:
            raise ConfigError(f"hydra.launcher.{key}: {str(error).splitlines()[0]}.") from None
        if key in ("nodes", "tasks_per_node") and value != 1:
            raise ConfigError(
                f"hydra.launcher.{key}={value} would start each job {value} times in one folder. Leave it at 1: a job "
                "starts its own nproc processes, and spans machines under torchrun."
            )


def _refuse_unused(node: Config, stock: Config, settings: list[Setting]) -> None:
    used = (*_USED, *(f"hydra.{name}" for name in ("launcher", "sweeper") if is_plugin(node[name])))
    ours, theirs = flatten(node, "hydra."), flatten(stock, "hydra.")
    changed = [key for key, value in ours.items() if not isinstance(value, dict) and theirs.get(key, {}) != value]
    given = {setting.key: setting for setting in settings}
    for key in (*changed, *(key for key in given if is_under(key, _FILLED_IN))):
        if not is_under(key, used) and (key in given or not is_under(key, _FILLED_IN)):
            why = next((why for name, why in _WHY_NOT.items() if is_under(key, [name])), "nothing reads it")
            raise given.get(key, Setting(key, None)).error(f"{key} cannot be set: {why}. Remove it.")
