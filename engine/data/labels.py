"""Name a table's classes, and give each its number."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..spec.errors import ConfigError
from .corpus import listed
from .records import Record, folded, shown

MOST_CLASSES = 10_000
_ONE_CLASS = (
    "data=table trains one class per row. Tags need a multi_label loss: give the job a dataset of your own, whose "
    "labels are a float for each tag, and +model.config.problem_type=multi_label_classification."
)


def label_name(value: object) -> str:
    """1, 1.0 and "1" are one class, since formats and spreadsheets turn each into the others."""
    text = str(value).strip()
    whole, point, zeros = text.partition(".")
    return whole if point and whole.lstrip("-").isdigit() and not zeros.strip("0") else text


def read_label(record: Record, column: str) -> str:
    if isinstance(value := record.fields[column], list):
        raise record.error(f"{column} is a list, {shown(value)}. {_ONE_CLASS}")
    return label_name(record.text(value, column))


def classes_in(found: Mapping[str, str], preferred: Sequence[str], stored: Sequence[str] = ()) -> tuple[str, ...]:
    """From names and their places, in the order of ``preferred`` if it has the same ones, or else of ``stored``."""
    if found.keys() <= set(stored) and len(set(stored)) == len(stored) > 1:
        order = [loosely(name) for name in preferred]
        is_known = sorted(order) == sorted(map(loosely, stored))
        return tuple(sorted(stored, key=lambda name: order.index(loosely(name))) if is_known else stored)
    if tags := _first_with_tags(found):
        raise ConfigError(
            f"{found[tags]} has the label `{shown(tags)}`, which looks like several tags. {_ONE_CLASS} "
            "If it is one class, list the classes in data.labels=[...]."
        )
    spellings: dict[str, str] = {}
    for name, place in found.items():
        if (other := spellings.setdefault(loosely(name), name)) != name:
            raise ConfigError(
                f"{place} has the label `{shown(name)}`, and {found[other]} has `{shown(other)}`. Spell them alike, "
                "or list the classes in data.labels=[...]: with one of the two, both are read as that one."
            )
    if len(found) < 2:
        [only] = found
        raise ConfigError(f"Every row has the label `{shown(only)}`. Set data.label to a column of two or more.")
    if sorted(map(loosely, preferred)) == sorted(spellings):
        return tuple(spellings[loosely(name)] for name in preferred)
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
    loose = {loosely(name): number for name, number in exact.items()}
    for name, place in found.items():
        if loosely(name) not in loose:
            known = listed([shown(name) for name in classes], 20)
            raise ConfigError(f"{place} has the label `{shown(name)}`, which is none of {known}. {advice}")
    return [exact.get(name, loose[loosely(name)]) for name in found]


def _first_with_tags(names: Iterable[str]) -> str | None:
    """Tags recur, alone or in another position. The words of `Arts, Crafts` or `Salem, Oregon` do not."""
    parts = {name: [loosely(part.strip("[]'\" ")) for part in re.split("[,;|]", name)] for name in names}
    uses = Counter(part for own in parts.values() for part in set(own))
    positions: defaultdict[str, set[int]] = defaultdict(set)
    for own in parts.values():
        for position, part in enumerate(own):
            positions[part].add(position if len(own) > 1 else -1)
    for name, own in parts.items():
        if len(own) < 2 or not all(own) or re.fullmatch(r"-?\d+,\d+", name):  # The last may have a decimal comma.
            continue
        is_prose = ", " in name and not name.startswith("[")
        moves, all_recur = any(len(positions[part]) > 1 for part in own), all(uses[part] > 1 for part in own)
        if (moves and all_recur) if is_prose else (moves or name.startswith("[")):
            return name
    return None


def loosely(name: str) -> str:
    return " ".join(folded(name).rstrip(".").split())
