"""A setting is one ``key=value`` that a user gave, with the place where they gave it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.words import show

GROUPS = ("model", "data", "strategy", "optimizer", "scheduler", "loss", "adapter")
SECTIONS = ("expect", "hardware", "generation")  # They hold keys, and have no options.
Config = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    prefix: str = ""  # Hydra's: + and ++ add a key, ~ removes one
    origin: str = ""  # a file and line; empty for the command line
    text: str = ""  # the value as it was written, where that is known

    @property
    def group(self) -> str:
        return self.key.partition(".")[0]

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {message}" if self.origin else message)

    def checked(self, check: Callable[[str, Any], Any], value: Any) -> Any:
        try:
            return check(self.key, value)
        except ConfigError as error:
            raise self.error(str(error)) from None

    def __str__(self) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={show(self.value)}"


def flatten(config: Config, parent: str = "") -> Config:
    """Every value by its dotted key, the mappings among them."""
    flat = {}
    for name, value in config.items():
        flat[f"{parent}{name}"] = value
        if isinstance(value, dict):
            flat |= flatten(value, f"{parent}{name}.")
    return flat


def overlaid(config: Config, top: Config) -> Config:
    """A copy with the values of ``top`` for the keys that both have."""
    shared = {key: new for key, new in top.items() if key in config}
    return config | {key: overlaid(config[key], new) if isinstance(new, dict) else new for key, new in shared.items()}


def is_under(key: str, parents: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every text in it changed."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def uses_adascale(config: Config) -> bool:
    return {"scale", "smoothing"} <= config["optimizer"].keys()
