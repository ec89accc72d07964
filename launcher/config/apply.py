"""Put one setting into a config, or say why it has no place there."""

import copy
import re
from dataclasses import replace
from typing import Any

from tightfit.engine.spec.checks import like
from tightfit.engine.spec.words import fold, match, read_scalar, suggest

from . import schema
from .other_tools import meant_key
from .settings import GROUPS, Config, Setting, flatten

_SEE_KEYS = " `launch --cfg job` lists the keys."
_TEXT_KEYS = ("resume", "spill_dir", "data.root", "data.path", "data.val_path", "data.text", "data.label", "model.name")
_ABSENT = object()


class NotOfThisOption(Exception):
    """The key may belong to another option of its group, so a sweep or a changed choice can leave it out."""


def apply(setting: Setting, config: Config, choices: dict[str, str]) -> Setting:
    """Change the config, and return the setting under the key's own spelling."""
    key, default = _find(setting.key, config)
    setting, strategy = replace(setting, key=key), config["strategy"].get("name")
    users = schema.DECLARED[name].strategies if (name := match(key, schema.DECLARED)) else ()
    # Any strategy takes `stages: null`, as a saved job has it.
    if users and strategy not in users and (setting.value is not None or key not in schema.CUT_KEYS):
        raise NotOfThisOption(f"strategy={strategy} ignores {key}. Remove it, or choose strategy={' or '.join(users)}.")
    is_added = setting.prefix.startswith("+") and setting.group in GROUPS and setting.group != "strategy"
    if default is _ABSENT and not is_added and not schema.is_metric_gate(key):
        _admit(setting, flatten(config), choices)
    *parents, name = key.split(".")
    node = config
    for parent in parents:
        if not isinstance(node.get(parent), dict):
            node[parent] = {}
        node = node[parent]
    if setting.prefix == "~" and setting.group in GROUPS:
        node.pop(name, None)
    else:
        node[name] = _value(setting, default)
    return setting


def _find(key: str, config: Config) -> tuple[str, Any]:
    """The key as the config spells it, and its value."""
    names: list[str] = []
    node: Any = config
    for part in key.split("."):
        name = match(part, node) if isinstance(node, dict) else None
        if name is None:
            return fold(key) if schema.is_metric_gate(fold(key)) else key, _ABSENT
        names, node = [*names, name], node[name]
    return ".".join(names), node


def _value(setting: Setting, default: Any) -> Any:
    key, value, text = setting.key, copy.deepcopy(setting.value), setting.text
    if key in _TEXT_KEYS and text and type(value) in (int, float):
        return text  # a folder named 007 is not the number 7
    if key == "data.augment":  # a flag, or names
        return read_scalar(value) if isinstance(value, str) else value
    check = schema.CHECKS.get(key) or like(default)
    if check is None or "${" in str(value):
        return value
    checked = setting.checked(check, value)
    if int in (type(checked), type(default)) and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise setting.error(f"{key}={text} could be {text[:-4]} or {text.replace('.', '')}. Write one of those.")
    return checked


def _admit(setting: Setting, known: Config, choices: dict[str, str]) -> None:
    """Raise unless the setting may add a key that the config lacks."""
    key, group = setting.key, setting.group
    if key == "tensorboard":
        raise setting.error("tensorboard is not a key. Write logger=tensorboard, or remove it.")
    if group not in GROUPS or group == "strategy":
        names = schema.DECLARED if group == "strategy" else [*known, *schema.CHECKS]
        raise setting.error(f"{key} is not a key.{suggest(key, names) or _SEE_KEYS}")
    if group == "adapter" and known.get("adapter._target_") is None and key != "adapter._target_":
        raise NotOfThisOption(f"adapter=none ignores {key}. Remove it, or choose adapter=lora or qlora.")
    # An empty mapping is an option's way to take any keys. transformers knows those of a model's config.
    is_open = key.count(".") > 1 and not known.get(key.rpartition(".")[0], True)
    is_open |= key.startswith("model.config.") and "models.hf." in str(known.get("model._target_"))
    if not (is_open or key == f"{group}._target_"):
        own = [name for name in known if name.startswith(f"{group}.") and name != f"{group}._target_"]
        hint = suggest(key, own) or (f" It has {', '.join(own)}." if own else "")
        if meant := meant_key(key, setting.value):
            hint = f" Did you mean {meant}?"
        elif key == "model.name":
            hint = " For a Hugging Face model, add model=hf."
        raise NotOfThisOption(
            f"{group}={choices[group]} has no key {key}.{hint} To pass its target a new argument, write +{key}."
        )
