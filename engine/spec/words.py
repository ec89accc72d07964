"""Read names and values as people type them, and suggest what a misspelt name meant."""

import difflib
import functools
import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

SECONDS_A_DAY = 86400
_WORDS = {"": None, "~": None, "null": None} | dict.fromkeys(("true", "yes", "on"), True)
_WORDS |= dict.fromkeys(("false", "no", "off"), False)
_INTEGER = re.compile(r"[+-]?\d{1,30}(_\d{3}){0,9}", re.ASCII)
_FLOAT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_CURLY_QUOTED = re.compile("[\u201c\u201e\u2018](.*)[\u201d\u201c\u2019]")


def read_scalar(text: str) -> Any:
    """What an unquoted value stands for."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number = text.replace("\u2212", "-")
    if _INTEGER.fullmatch(number):
        return int(number)
    if _FLOAT.fullmatch(number):
        return float(number)
    quoted = _CURLY_QUOTED.fullmatch(text)
    return quoted[1] if quoted else text


def show(value: Any) -> str:
    """A value as one would type it."""
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)
    )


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


def rough_seconds(seconds: float) -> str:
    for unit, length in (("days", SECONDS_A_DAY), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def rough_bytes(size: float) -> str:
    """For reading only. ``format_bytes`` prints a size that can be pasted as a budget."""
    for unit, length in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if size >= length:
            return f"{size / length:,.1f}{unit}"
    return f"{size / 1024:.0f}KiB"
