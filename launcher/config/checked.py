"""Resolve a composed config's interpolations, and hold every key to the schema."""

import copy
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.engine.spec.errors import ConfigError

from . import schema
from .settings import GROUPS, Config, Setting, flatten, suggest

_NO_ADAPTER = {"_target_": None}


def resolved(config: Config, hydra: DictConfig, applied: list[Setting]) -> Config:
    if not any(isinstance(value, str) and ("${" in value or value == "???") for value in _leaves(config)):
        return config
    try:
        HydraConfig.instance().set_config(copy.deepcopy(hydra))
        return cast(Config, OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True))
    except (OmegaConfBaseException, RecursionError) as error:
        key = str(getattr(error, "full_key", None) or "a key")
        missing = flatten(config).get(key) == "???"
        message = f"{key} has no default. Set {key}=..." if missing else f"{key}: {str(error).splitlines()[0]}."
        raise _last(applied, key).error(message) from None


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [value]


def checked(config: Config, applied: list[Setting]) -> Config:
    """Check every key, also those that an option's file set, and put each value in the form in which it is used."""
    flat = flatten(config)
    checks = schema.KEYS | {key: check for key, check in schema.OPTION_KEYS.items() if key in flat}
    for key in flat:
        group = key.partition(".")[0]
        if key not in (*checks, *GROUPS, "expect", "hardware") and (group == "strategy" or group not in GROUPS):
            hint = suggest(key, [*schema.KEYS, *schema.OPTION_KEYS])
            raise ConfigError(f"{key}, which a file in the config folder sets, is not a key.{hint}")
    for key, check in checks.items():
        parent, _, name = key.rpartition(".")
        node = config[parent] if parent else config
        if not isinstance(node, dict):
            raise _last(applied, parent).error(f"{parent} holds keys, such as {key}, and takes no value itself.")
        node[name] = _last(applied, key).checked(check, node.get(name))
    for group in GROUPS:
        needed = "name" if group == "strategy" else "_target_"
        if not isinstance(flat.get(f"{group}.{needed}"), str) and (group, config[group]) != ("adapter", _NO_ADAPTER):
            example = "name: dtr" if group == "strategy" else f"_target_: my_code.build_{group}"
            raise _last(applied, group).error(f"The {group} option has no {needed}. Add a line such as `{example}`.")
    return config


def _last(applied: list[Setting], key: str) -> Setting:
    return next((setting for setting in reversed(applied) if setting.key == key), Setting(key, None))
