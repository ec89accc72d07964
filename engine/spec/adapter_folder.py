"""What the folder of a saved adapter says of itself. The launcher reads this too, so nothing here imports peft."""

import json
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .paths import user_path

CONFIG_FILE = "adapter_config.json"
BASE_FOLDER = "base"  # in it: the base model's changed configuration, and links to its weights
PEFT_PREFIX = "base_model.model."  # before each name in its weights
# peft's names for the keys of conf/adapter.
PEFT_NAMES = {"r": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}


def adapter_settings(name: object) -> dict[str, Any] | None:
    """None unless ``name`` is a folder with an adapter and no whole model."""
    folder = user_path(name)
    if not (folder / CONFIG_FILE).is_file() or (folder / "config.json").exists():
        return None
    try:
        return dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{folder / CONFIG_FILE} cannot be read: {error}. Restore it from a copy.") from None


def base_name(name: str) -> str:
    """The name of the model that an adapter is for. A whole model is its own base."""
    if (settings := adapter_settings(name)) is None:
        return name
    if (own := Path(name, BASE_FOLDER).absolute()).is_dir():  # The settings name it by where it was first.
        return str(own)
    base = settings.get("base_model_name_or_path")
    if not base:
        raise ConfigError(
            f"The adapter in {name} is for a model that cannot be loaded by a name. Train it further with resume=RUN."
        )
    if base.startswith((".", "/")) and not Path(base).is_dir():
        raise ConfigError(
            f"The adapter in {name} is for the model in {base}, which is gone. "
            f"Put it back, or correct base_model_name_or_path in {Path(name, CONFIG_FILE)}."
        )
    return str(base)
