"""A setting is one ``key=value`` that a user gave, with the place where they gave it."""

import difflib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tightfit.engine.errors import ConfigError

GROUPS = ("model", "data", "strategy", "optimizer", "scheduler", "loss")


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    prefix: str = ""  # Hydra's: + and ++ add a key, ~ removes one
    origin: str = ""  # a file and line; empty for the command line

    @property
    def group(self) -> str:
        return self.key.partition(".")[0]

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}: {message}" if self.origin else message)

    def __str__(self) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={show(self.value)}"


def show(value: Any) -> str:
    """A value as one would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return name.strip().casefold().replace("-", "_").replace(" ", "_")


def match(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one spells, in whatever letter case."""
    names = list(known)
    return name if name in names else next((other for other in names if fold(other) == fold(name)), None)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, led by a space, or nothing."""
    names = list(known)
    leaf = fold(name).rpartition(".")[2]
    near = [other for other in names if fold(other).rpartition(".")[2] == leaf]
    near = near or difflib.get_close_matches(fold(name), names, n=1)
    return f" Did you mean {near[0]}?" if near else ""
