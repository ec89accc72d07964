"""Declare a config key once, as a field of a dataclass.

The launcher takes the key's default and check from that field, and the job's process fills the field from the config.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from .checks import Check

T = TypeVar("T")


@dataclass(frozen=True)
class Key:
    default: Any  # as YAML has it
    check: Check
    convert: Callable[[Any], Any] | None = None  # from the checked value, unless that is null, to the field's type
    strategies: tuple[str, ...] = ()  # those that read it; none means every job

    def load(self, value: Any) -> Any:
        return value if value is None or self.convert is None else self.convert(value)


def key(default: Any, check: Check, convert: Callable[[Any], Any] | None = None, *, of: tuple[str, ...] = ()) -> Any:
    declared = Key(default, check, convert, of)
    return field(default_factory=lambda: declared.load(default), metadata={"key": declared})


def keys_of(kind: Any) -> dict[str, Key]:
    return {own.name: own.metadata["key"] for own in fields(kind) if "key" in own.metadata}


def from_config(kind: type[T], config: Mapping[str, Any], /, **others: Any) -> T:
    """``others`` gives the fields that are no keys, and wins over the config."""
    given = {name: declared for name, declared in keys_of(kind).items() if name in config and name not in others}
    return kind(**{name: declared.load(config[name]) for name, declared in given.items()}, **others)


def with_tuples(value: Any) -> Any:
    """YAML has only lists, where PyTorch wants a tuple, as for ``betas``."""
    if isinstance(value, dict):
        return {name: with_tuples(item) for name, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value
