"""Compose one job's config: Hydra merges the chosen options, then the job file and the command line go on top.

The settings are applied here and not by Hydra, which accepts a misspelt ``+key``, rejects a swept key that one
strategy lacks, and cannot say which line of a file a value came from.
"""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.engine.errors import ConfigError
from tightfit.engine.options import STRATEGIES

from . import schema
from .catalog import Catalog, quote
from .settings import GROUPS, Setting, match, suggest

Config = dict[str, Any]


@dataclass
class Composed:
    config: Config
    choices: dict[str, str]  # the option of each group, or the name of a _target_ that replaced it
    hydra: DictConfig  # what Hydra composed, with its own `hydra` node
    applied: list[Setting] = field(default_factory=list)
    unused: list[tuple[Setting, ConfigError]] = field(default_factory=list)  # keys of options that were not chosen


def compose(catalog: Catalog, from_file: list[Setting], typed: list[Setting]) -> Composed:
    typed = [part for setting in typed for part in _split_mapping(setting)]
    replaced = _replaced_groups(from_file, typed)
    # Keys written beside a `_target_` are that target's arguments, and go when it goes.
    targets = {setting.group for setting in from_file if setting.key == f"{setting.group}._target_"}
    settings = [s for s in from_file if s.group not in replaced & targets] + typed
    job = _compose_options(catalog, settings)
    for setting in settings:
        if _is_hydras(setting) or catalog.is_group(setting.key):
            continue
        try:
            job.applied.append(_apply(job, setting, catalog))
        except _NotOfThisOption as unused:
            group = "strategy" if setting.key in schema.STRATEGY_OF else setting.group
            if not (setting.origin and group in replaced):
                job.unused.append((setting, setting.error(str(unused))))
    job.config = _checked(_resolved(job), job.applied)
    return job


class _NotOfThisOption(Exception):
    """The key may belong to another option of its group, so a sweep or a changed choice can leave it out."""


def _is_hydras(setting: Setting) -> bool:
    return setting.key.startswith(("hydra.", "hydra/"))


def _split_mapping(setting: Setting) -> list[Setting]:
    """``optimizer={lr:0.1}`` sets each key."""
    if not isinstance(setting.value, dict) or setting.key not in (*GROUPS, "expect", "hardware"):
        return [setting]
    prefix = "++" if "_target_" in setting.value else setting.prefix
    return [Setting(f"{setting.key}.{name}", value, prefix) for name, value in setting.value.items()]


def _replaced_groups(from_file: list[Setting], typed: list[Setting]) -> set[str]:
    """The groups in which the command line picks another option than the job file."""
    written = {s.key: str(s.value).casefold() for s in from_file}
    return {s.key for s in typed if s.key in GROUPS and str(s.value).casefold() != written.get(s.key)}


def _compose_options(catalog: Catalog, settings: list[Setting]) -> Composed:
    picks = {s.key: catalog.pick(s) for s in settings if catalog.is_group(s.key)}
    targets = {s.group: str(s.value) for s in settings if s.group in GROUPS and s.key == f"{s.group}._target_"}
    common = [_for_hydra(key, option) for key, option in picks.items() if key not in GROUPS or key == "model"]
    common += [f"{s.prefix}{s.key}={quote(s.value)}" for s in settings if s.key.startswith("hydra.")]
    if "model" in targets and "model" not in picks:
        common.append("~model")
    others = {group: option for group, option in picks.items() if group in GROUPS and group != "model"}
    hydra = catalog.compose([*common, *(_for_hydra(*pick) for pick in others.items())])
    config = _plain(hydra)
    del config["hydra"]
    choices = {group: str(hydra.hydra.runtime.choices.get(group)) for group in GROUPS}
    for group, option in others.items():
        # A model's file tunes its own data, loss and optimizer. That must not leak into another option.
        if group != "strategy" and option != catalog.compose(common).hydra.runtime.choices.get(group):
            config[group] = _plain(catalog.compose([], root=f"{group}/{option}")).get(group)
    for group in targets.keys() - picks.keys():
        config[group], choices[group] = {}, targets[group].rpartition(".")[2]
    applied = [replace(s, value=picks[s.key]) for s in settings if s.key in picks and not _is_hydras(s)]
    return Composed(config, choices, hydra, applied)


def _for_hydra(group: str, option: str) -> str:
    in_defaults = group in GROUPS or group.startswith("hydra/")
    return f"{'' if in_defaults else '+'}{group}={quote(option)}"


def _plain(config: DictConfig, resolve: bool = False) -> Any:
    return OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)


def _apply(job: Composed, setting: Setting, catalog: Catalog) -> Setting:
    """Put one setting into the config, and return it under the key's own spelling."""
    known = flatten(job.config)
    key = match(setting.key, known) or setting.key
    strategy = job.config["strategy"].get("name")
    if schema.STRATEGY_OF.get(key, strategy) != strategy and setting.value is not None:
        raise _NotOfThisOption(_ignored(key, strategy, [schema.STRATEGY_OF[key]]))
    if key not in known:
        _admit(job, setting, catalog)
    *parents, name = key.split(".")
    node = job.config
    for parent in parents:
        if not isinstance(node.get(parent), dict):
            node[parent] = {}
        node = node[parent]
    value = copy.deepcopy(setting.value)
    check = None if key in schema.KEYS or key in schema.OPTION_KEYS else schema.like(known.get(key))
    if setting.prefix == "~" and setting.group in GROUPS:
        node.pop(name, None)
    else:
        node[name] = _run(check, key, value, setting) if check and "${" not in str(value) else value
    return replace(setting, key=key)


def _admit(job: Composed, setting: Setting, catalog: Catalog) -> None:
    """Raise unless the setting may add a key that the config lacks."""
    key, group = setting.key, setting.group
    known = flatten(job.config)
    if group not in GROUPS:
        hint = suggest(key, dict.fromkeys([*known, *schema.OPTION_KEYS])) or " `launch --cfg job` lists the keys."
        raise setting.error(f"{key} is not a key.{hint}")
    own = [name for name in known if name.startswith(f"{group}.") and name != f"{group}._target_"]
    if group == "strategy":
        options = {name: _plain(catalog.compose([], root=f"strategy/{name}")) for name in STRATEGIES}
        users = [name for name, option in options.items() if match(key, flatten(option))]
        if users:
            raise _NotOfThisOption(_ignored(key, job.config["strategy"].get("name"), users))
        names = [*schema.STRATEGY_OF, *(name for name in schema.OPTION_KEYS if name.startswith("strategy."))]
        raise setting.error(f"{key} is not a key.{suggest(key, names) or ' `launch --cfg job` lists the keys.'}")
    parent = known.get(key.rpartition(".")[0], "")
    # An empty mapping, or null, is an option's way to take any keys.
    if (
        not setting.prefix.startswith("+")
        and key != f"{group}._target_"
        and (key.count(".") < 2 or parent not in ({}, None))
    ):
        hint = suggest(key, own) or (f" It has {', '.join(own)}." if own else "")
        raise _NotOfThisOption(
            f"{group}={job.choices[group]} has no key {key}.{hint} To pass its target a new argument, write +{key}."
        )


def _ignored(key: str, strategy: str, users: list[str]) -> str:
    return f"strategy={strategy} ignores {key}. Remove it, or choose strategy={' or '.join(users)}."


def flatten(config: Config, parent: str = "") -> Config:
    """Every value by its dotted key, the mappings among them."""
    flat = {}
    for name, value in config.items():
        flat[f"{parent}{name}"] = value
        if isinstance(value, dict):
            flat |= flatten(value, f"{parent}{name}.")
    return flat


def _resolved(job: Composed) -> Config:
    if not any(isinstance(value, str) and ("${" in value or value == "???") for value in _leaves(job.config)):
        return job.config
    try:
        HydraConfig.instance().set_config(copy.deepcopy(job.hydra))
        return _plain(OmegaConf.create(job.config), resolve=True)
    except (OmegaConfBaseException, RecursionError) as error:
        key = str(getattr(error, "full_key", None) or "a key")
        missing = flatten(job.config).get(key) == "???"
        message = f"{key} has no default. Set {key}=..." if missing else f"{key}: {str(error).splitlines()[0]}."
        raise _last(job.applied, key).error(message) from None


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [value]


def _checked(config: Config, applied: list[Setting]) -> Config:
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
        node[name] = _run(check, key, node.get(name), _last(applied, key))
    for group in GROUPS:
        needed = "name" if group == "strategy" else "_target_"
        if not isinstance(flat.get(f"{group}.{needed}"), str):
            example = "name: dtr" if group == "strategy" else f"_target_: my_code.build_{group}"
            raise _last(applied, group).error(f"The {group} option has no {needed}. Add a line such as `{example}`.")
    return config


def _last(applied: list[Setting], key: str) -> Setting:
    return next((setting for setting in reversed(applied) if setting.key == key), Setting(key, None))


def _run(check: schema.Check, key: str, value: Any, setting: Setting) -> Any:
    try:
        return check(key, value)
    except ConfigError as error:
        raise setting.error(str(error)) from None
