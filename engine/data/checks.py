"""Checks on the settings of model and data options, whose messages name the key as the user types it."""

import contextlib
import importlib
import os
import traceback
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType

from ..spec.errors import ConfigError
from ..spec.paths import user_path


def require_counts(group: str, *, least: int = 1, **values: object) -> None:
    for key, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ConfigError(f"{group}.{key}={value} must be a whole number of at least {least}.")


def require_fractions(group: str, **values: object) -> None:
    for key, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
            raise ConfigError(f"{group}.{key}={value} must be a number from 0 up to, but not including, 1.")


def require_flags(group: str, **values: object) -> None:
    for key, value in values.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{group}.{key}={value} must be true or false.")


def require_task(data: str, task: object, wanted: str) -> None:
    if task not in (None, wanted):
        raise ConfigError(
            f"data={data} does not suit the model's task, {task}. It needs model=hf, or model.task={wanted}."
        )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs the {module.partition('.')[0]} package ({error}). "
            f"Install it with: pip install 'tightfit[{extra}]'"
        ) from None


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    close = get_close_matches(str(value), list(choices), n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else f"Choose from {', '.join(choices)}."
    raise ConfigError(f"{key}={value} is not known. {hint}")


def require_heads(width: int, heads: int) -> None:
    require_counts("model", width=width, heads=heads)
    if width % heads:
        raise ConfigError(f"model.width={width} must be a multiple of model.heads={heads}.")


def require_path(key: str, value: object, wanted: str) -> Path:
    """The absolute form of a path that exists. ``wanted`` says what belongs there."""
    if value is None:
        raise ConfigError(f"{key} is not set. Add {key}=PATH, the path of {wanted}.")
    path = user_path(value).absolute()
    if not path.exists():
        raise ConfigError(f"{key}: {path} does not exist. Set {key} to {wanted}.")
    return path


@contextlib.contextmanager
def naming_files(key: str) -> Iterator[None]:
    """A file that a target or a dataset cannot open is bad input, and no fault in its code."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        libraries = (os.path.dirname(os.__file__) + os.sep, "site-packages", "dist-packages", "<frozen")
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if not any(part in f.filename for part in libraries)), frames[-1])
        what = f"{error.filename}: {error.strerror}" if error.filename else f"a file: {str(error).rstrip('.')}"
        raise ConfigError(
            f"{key} cannot open {what} ({frame.filename}, line {frame.lineno}). "
            f"Check the path; a relative one starts from {os.getcwd()}."
        ) from None


def require_classes(origin: str, found: int, limit: int | None) -> None:
    """A label beyond the model's outputs would otherwise fail inside the loss, and on CUDA without saying why."""
    if limit is None:
        return
    require_counts("data", classes=limit)
    if found > limit:
        raise ConfigError(f"{origin} has {found} classes, but the model has {limit}. Set model.num_classes={found}.")
