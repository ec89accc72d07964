"""Resolve a composed config's interpolations, and hold every key to the schema."""

from tightfit.engine.spec.checks import items, listed_metrics, metric_limit
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.words import suggest

from . import schema
from .hydra_settings import with_pending_folder
from .interpolation import Unresolved, resolve, templates_of
from .settings import GROUPS, SECTIONS, Config, Setting, flatten

_NO_ADAPTER = {"_target_": None}


def resolved(config: Config, hydra_node: Config, applied: list[Setting]) -> tuple[Config, Config]:
    """The config, and those of its keys that read the environment, unresolved."""
    for key, as_list in (("metrics", listed_metrics), ("param_groups", items)):
        if isinstance(config.get(key), dict):  # Or what is in it would pass for keys of the job.
            config = config | {key: as_list(config[key])}
    flat = flatten(config)
    if missing := next((key for key, value in flat.items() if value == "???"), None):
        raise _last(applied, missing).error(f"{missing} has no default. Set {missing}=...")
    if not any(mark in str((config, hydra_node["job"]["env_set"])) for mark in ("${", "???")):
        return config, {}
    tree = {**config, "hydra": with_pending_folder(hydra_node)}
    try:
        return resolve(tree, *config), templates_of(tree, *tree) if "oc.env" in str(tree) else {}
    except Unresolved as error:
        raise _last(applied, error.key).error(str(error)) from None


def checked(config: Config, applied: list[Setting]) -> Config:
    """Check every key, also those that an option's file set, and put each value in the form in which it is used."""
    flat = flatten(config)
    checks = {key: check for key, check in schema.CHECKS.items() if key in flat or key in schema.KEYS}
    checks |= {key: metric_limit for key in flat if schema.is_metric_gate(key) and key not in checks}
    for key in flat:
        group = key.partition(".")[0]
        if key not in (*checks, *GROUPS, *SECTIONS) and (group == "strategy" or group not in GROUPS):
            hint = suggest(key, schema.CHECKS)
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
