"""A setting is one ``key=value`` that a user gave, with the place where they gave it."""

import difflib
import functools
import json
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tightfit.engine.spec.errors import ConfigError

GROUPS = ("model", "data", "strategy", "optimizer", "scheduler", "loss", "adapter")
Config = dict[str, Any]
AUTO = "auto"  # as `resume`: the run's own folder
# These stay in a checked config until the job starts, so that it is the same job in whichever folder it runs.
RUN_FOLDER, SWEEP_FOLDER = "${hydra:runtime.output_dir}", "${hydra:sweep.dir}"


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


def metric_name(metric: str | Config) -> str:
    return metric if isinstance(metric, str) else metric["name"]


def show(value: Any) -> str:
    """A value as one would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@functools.lru_cache(2**14)
def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return unicodedata.normalize("NFKC", name).strip().casefold().replace("-", "_").replace(" ", "_")


def match(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one spells, in whatever letter case."""
    names = list(known)
    return name if name in names else next((other for other in names if fold(other) == fold(name)), None)


def suggest(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence with the nearest known name, led by a space, or nothing."""
    names = list(known)
    leaf = fold(name).rpartition(".")[2]
    near = [other for other in names if fold(other).rpartition(".")[2] == leaf]
    # Compared without their common group, which would make any two keys look alike.
    parent = name.rpartition(".")[0]
    stem = parent if all(other.startswith(parent) for other in names) else ""
    ends = {fold(other[len(stem) :]): other for other in names}
    near = near or [ends[end] for end in difflib.get_close_matches(fold(name[len(stem) :]), ends, 1, likeness)]
    return f" Did you mean {near[0]}?" if near else ""
