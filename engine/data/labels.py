"""Name a table's classes, and give each its number."""

import re
from collections.abc import Mapping, Sequence

from ..spec.errors import ConfigError
from .corpus import listed
from .records import Record, folded, shown

MOST_CLASSES = 10_000


def label_name(value: object) -> str:
    """1, 1.0 and "1" are one class, since formats and spreadsheets turn each into the others."""
    text = str(value).strip()
    whole, point, zeros = text.partition(".")
    return whole if point and whole.lstrip("-").isdigit() and not zeros.strip("0") else text


def read_label(record: Record, column: str) -> str:
    return label_name(record.text(record.fields[column], column))


def classes_in(found: Mapping[str, str], preferred: Sequence[str], stored: Sequence[str] = ()) -> tuple[str, ...]:
    """From names and their places, in the order of ``preferred`` if it has the same ones, or else of ``stored``."""
    if found.keys() <= set(stored) and len(set(stored)) == len(stored) > 1:
        order = [_loosely(name) for name in preferred]
        is_known = sorted(order) == sorted(map(_loosely, stored))
        return tuple(sorted(stored, key=lambda name: order.index(_loosely(name))) if is_known else stored)
    spellings: dict[str, str] = {}
    for name, place in found.items():
        if (other := spellings.setdefault(_loosely(name), name)) != name:
            raise ConfigError(
                f"{place} has the label `{shown(name)}`, and {found[other]} has `{shown(other)}`. Spell them alike, "
                "or list the classes in data.labels=[...]: with one of the two, both are read as that one."
            )
    if len(found) < 2:
        [only] = found
        raise ConfigError(f"Every row has the label `{shown(only)}`. Set data.label to a column of two or more.")
    if sorted(map(_loosely, preferred)) == sorted(spellings):
        return tuple(spellings[_loosely(name)] for name in preferred)
    if not all(re.fullmatch(r"-?\d{1,18}([.,]\d+)?", name) for name in found):
        return tuple(sorted(found))
    if score := next((name for name in found if not name.lstrip("-").isdigit()), None):
        raise ConfigError(
            f"{found[score]} has the label `{score}`, which looks like a score, and data=table trains classifiers. "
            "If these are classes, list them in data.labels=[...]."
        )
    return tuple(sorted(found, key=int))


def numbers_of(found: Mapping[str, str], classes: Sequence[str], advice: str) -> list[int]:
    """The number among ``classes`` of each name that was found."""
    exact = {name: number for number, name in enumerate(classes)}
    loose = {_loosely(name): number for name, number in exact.items()}
    for name, place in found.items():
        if _loosely(name) not in loose:
            known = listed([shown(name) for name in classes], 20)
            raise ConfigError(f"{place} has the label `{shown(name)}`, which is none of {known}. {advice}")
    return [exact.get(name, loose[_loosely(name)]) for name in found]


def _loosely(name: str) -> str:
    return " ".join(folded(name).rstrip(".").split())
