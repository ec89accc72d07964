"""Remember a model's measured times, so that the same job is cut in the same place every time it runs.

The cut decides which process draws each dropout mask and how much memory each needs. If noise could move it, a run
would not repeat, and the budget that a refusal names might not be enough for the next try.
"""

import contextlib
import hashlib
import json
from pathlib import Path

from ...spec.paths import cache_folder, replace_text


def recall(identity: object, count: int) -> list[float] | None:
    """The ``count`` times stored for ``identity``, if there are any."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        seconds = [float(value) for value in json.loads(_path(identity).read_text())]
        if len(seconds) == count and all(0 <= value < float("inf") for value in seconds):
            return seconds
    return None


def remember(identity: object, seconds: list[float]) -> None:
    """A cache that cannot be written only means measuring again."""
    path = _path(identity)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, json.dumps(seconds))


def _path(identity: object) -> Path:
    return cache_folder() / "balance" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.json"
