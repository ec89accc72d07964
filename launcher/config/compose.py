"""Compose one job's config: Hydra merges the chosen options, then the job file and the command line go on top.

The settings are applied here and not by Hydra, which accepts a misspelt ``+key``, rejects a swept key that one
strategy lacks, and cannot say which line of a file a value came from.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.options import STRATEGIES

from . import schema
from .apply import NotOfThisOption, apply
from .catalog import Catalog, quote
from .checked import checked, resolved
from .hydra_settings import OPEN_KEYS, Place, record_overrides, unresolved_node
from .other_tools import refuse_their_keys
from .settings import GROUPS, SECTIONS, Config, Setting, is_under


@dataclass
class Composed:
    config: Config
    choices: dict[str, str]  # the option of each group, or the name of a _target_ that replaced it
    hydra: DictConfig  # what Hydra composed, with its own `hydra` node
    applied: list[Setting] = field(default_factory=list)
    hydra_node: Config = field(default_factory=dict)  # that node for this job, not yet resolved
    templates: Config = field(default_factory=dict)  # the keys that read the environment, unresolved
    unused: list[tuple[Setting, ConfigError]] = field(default_factory=list)  # keys of options that were not chosen


def compose(catalog: Catalog, from_file: list[Setting], typed: list[Setting], place: Place) -> Composed:
    job, settings = compose_options(catalog, from_file, typed)
    replaced = _replaced_groups(from_file, typed)
    job.hydra_node = unresolved_node(job.hydra, settings, place, catalog)
    for setting in settings:
        if _is_hydras(setting) or catalog.is_group(setting.key):
            continue
        try:
            job.applied.append(apply(setting, job.config, job.choices))
        except NotOfThisOption as unused:
            if not (setting.origin and _is_of_replaced_option(setting, replaced, catalog)):
                job.unused.append((setting, setting.error(str(unused))))
    record_overrides(job.hydra_node, [setting for setting in job.applied if not setting.origin], job.choices)
    config, job.templates = resolved(job.config, job.hydra_node, job.applied)
    job.config = checked(config, job.applied)
    return job


def compose_options(catalog: Catalog, from_file: list[Setting], typed: list[Setting]) -> tuple[Composed, list[Setting]]:
    """Hydra's part of the work, and the settings that go on top of it."""
    refuse_their_keys([setting for setting in (*from_file, *typed) if not catalog.is_group(setting.group)])
    replaced = _replaced_groups(from_file, typed)
    typed = [part for setting in typed for part in _split_mapping(setting)]
    picks = {s.key: s for s in typed if s.key in replaced}
    settings = [s for s in from_file if s.group not in picks or _outlives(s, picks[s.group], catalog)] + typed
    return _merge_options(catalog, settings), settings


def _outlives(setting: Setting, pick: Setting, catalog: Catalog) -> bool:
    """The keys that a file adds to an option, or writes beside a ``_target_``, go when that option goes.

    Not so a key such as ``optimizer.lr``, which means the same to the new option.
    """
    if not setting.prefix:
        return True
    name = setting.key.partition(".")[2]
    is_shared = setting.group in ("optimizer", "scheduler", "loss", "adapter") and not name.startswith("_")
    return is_shared and name in catalog.option(pick.key, catalog.pick(pick))


def _is_of_replaced_option(setting: Setting, replaced: set[str], catalog: Catalog) -> bool:
    """A misspelt key belongs to no option, and must not be dropped as if it did."""
    group = setting.group
    if group == "strategy" or group in schema.CUT_KEYS:
        return "strategy" in replaced
    options = (catalog.compose([_for_hydra(group, name)])[group] for name in catalog.loader.get_group_options(group))
    return group in replaced and any(setting.key.split(".")[1] in option.keys() for option in options)  # noqa: SIM118


def _is_hydras(setting: Setting) -> bool:
    return setting.key.startswith(("hydra.", "hydra/"))


def _split_mapping(setting: Setting) -> list[Setting]:
    """``optimizer={lr:0.1}`` sets each key."""
    if not isinstance(setting.value, dict) or setting.key not in (*GROUPS, *SECTIONS):
        return [setting]
    prefix = "++" if "_target_" in setting.value else setting.prefix
    return [Setting(f"{setting.key}.{name}", value, prefix) for name, value in setting.value.items()]


def _replaced_groups(from_file: list[Setting], typed: list[Setting]) -> set[str]:
    """The groups in which the command line picks another option than the job file."""
    written = {s.key: str(s.value).casefold() for s in from_file}
    picks = [s for s in typed if s.key in GROUPS and not isinstance(s.value, dict)]
    return {s.key for s in picks if str(s.value).casefold() != written.get(s.key)}


def _merge_options(catalog: Catalog, settings: list[Setting]) -> Composed:
    picks = {s.key: catalog.pick(s) for s in settings if catalog.is_group(s.key)}
    targets = {s.group: str(s.value) for s in settings if s.group in GROUPS and s.key == f"{s.group}._target_"}
    common = [_for_hydra(key, option) for key, option in picks.items() if key not in GROUPS or key == "model"]
    common += [_hydra_override(s) for s in settings if s.key.startswith("hydra.")]
    if "model" in targets and "model" not in picks:
        common.append("~model")
    others = {group: option for group, option in picks.items() if group in GROUPS and group != "model"}
    hydra = catalog.compose([*common, *(_for_hydra(*pick) for pick in others.items())])
    config: Any = OmegaConf.to_container(hydra)
    del config["hydra"]
    choices = {group: str(hydra.hydra.runtime.choices.get(group)) for group in GROUPS}
    for group, option in others.items():
        # A model's file tunes its own data, loss and optimizer. That must not leak into another option.
        if group != "strategy" and option != catalog.compose(common).hydra.runtime.choices.get(group):
            config[group] = catalog.option(group, option)
    for group in targets.keys() - picks.keys():
        config[group], choices[group] = {}, targets[group].rpartition(".")[2]
    for group in GROUPS:
        if not isinstance(config.get(group), dict):
            raise ConfigError(
                f"A file in the config folder gives {group} a plain value, or nothing. There, pick an option with "
                f"`defaults: [override /{group}: NAME]`, and define one with `_target_`."
            )
    if config["strategy"].get("name") in STRATEGIES:
        config["strategy"] = schema.strategy_defaults(config["strategy"]["name"]) | config["strategy"]
    applied = [replace(s, value=picks[s.key]) for s in settings if s.key in picks and not _is_hydras(s)]
    return Composed(config, choices, hydra, applied)


def _hydra_override(setting: Setting) -> str:
    is_open = is_under(setting.key, OPEN_KEYS)
    if setting.prefix == "~" and (not is_open or setting.key in OPEN_KEYS):
        raise ConfigError(f"{setting.key} cannot be removed. Give it a value, or leave it as it is.")
    if setting.prefix == "~":
        return str(setting)
    return f"{'++' if is_open else setting.prefix}{setting.key}={quote(setting.value)}"


def _for_hydra(group: str, option: str) -> str:
    in_defaults = group in GROUPS or group.startswith("hydra/")
    return f"{'' if in_defaults else '+'}{group}={quote(option)}"
