"""Keep measurements between jobs, in the user's cache. An entry that is lost or damaged only means measuring again."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ..spec.paths import cache_folder, replace_text

T = TypeVar("T")


def recall(subject: str, key: object, parse: Callable[[Any], T]) -> T | None:
    """What ``parse`` makes of the JSON stored under ``key``, or None if there is none or ``parse`` rejects it."""
    try:
        return parse(json.loads(_path(subject, key).read_bytes()))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def remember(subject: str, key: object, value: Any) -> None:
    """Keys are told apart by their ``repr``."""
    path = _path(subject, key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, json.dumps(value))


def _path(subject: str, key: object) -> Path:
    return cache_folder() / subject / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
