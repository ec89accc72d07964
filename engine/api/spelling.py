"""Messages are written for the command line. In a script they spell each option as ``fit`` takes it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..spec.errors import TightfitError

_OPTIONS = "budget|host_budget|spill_dir|device|strategy|solver|heuristic"
# What the launcher has and ``fit`` has not, in the script's own terms.
_PHRASES = {
    "lower batch_size": "use smaller batches",
    "Twice the microbatches": "Half the batch",
    "precision=bf16": "autocast to bfloat16",
}
_RULES = (
    (re.compile(r"\bstrategy\.(?=\w)"), ""),
    (re.compile(r"(?<=\w=)(true|false)\b"), lambda match: match[1].capitalize()),
    (re.compile(rf"""(?<![\w.])({_OPTIONS})=(?!["']|None\b|-?\d+\b(?![.%]?\d|%)|\.\.\.)(\S*[^\s.,;:)])"""), r'\1="\2"'),
)


def in_python(message: str) -> str:
    """Advice to use the launch command keeps that command's spelling."""
    ours, command, theirs = message.partition("launch command")
    for phrase, instead in _PHRASES.items():
        ours = ours.replace(phrase, instead)
    for pattern, instead in _RULES:  # type: ignore[assignment]
        ours = pattern.sub(instead, ours)
    return ours + command + theirs


@contextmanager
def spelled_for_python() -> Iterator[None]:
    try:
        yield
    except TightfitError as error:
        error.args = (in_python(str(error)),)
        raise
