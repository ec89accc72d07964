"""Name a table's classes, and give each its number."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..spec.errors import ConfigError
from .corpus import listed
from .records import Record, folded, shown
from .store import Tally

MOST_CLASSES = 10_000


def label_name(value: object) -> str:
    """1, 1.0 and "1" are one class, since formats and spreadsheets turn each into the others."""
    text = str(value).strip()
    whole, point, zeros = text.partition(".")
    return whole if point and whole.lstrip("-").isdigit() and not zeros.strip("0") else text


def class_number(name: str, record: Record, column: str, tally: Tally) -> int:
    """In order of appearance."""
    tally.classes.setdefault(name, record.place)
    if len(tally.classes) > MOST_CLASSES:
        raise record.error(
            f"{column} has over {MOST_CLASSES:,} values. Set data.label to the classes, or change model.task."
        )
    return tally.class_numbers.setdefault(name, len(tally.class_numbers))


def classes_in(found: Mapping[str, str], own: Sequence[str], stored: Sequence[str]) -> tuple[str, ...]:
    """From names and their places: in the model's ``own`` order if it has the same ones, or else sorted.

    ``stored`` classes, which a file lists or an earlier run saved, are all kept if the names are among them.
    """
    if found.keys() <= set(stored) and len(set(stored)) == len(stored) > 1:
        order = [loosely(name) for name in own]
        is_known = sorted(order) == sorted(map(loosely, stored))
        return tuple(sorted(stored, key=lambda name: order.index(loosely(name))) if is_known else stored)
    spellings: dict[str, str] = {}
    for name, place in found.items():
        if (other := spellings.setdefault(loosely(name), name)) != name:
            raise ConfigError(
                f"{place} has the label `{shown(name)}`, and {found[other]} has `{shown(other)}`. Spell them alike, "
                "or list the classes in data.labels=[...]: with one of the two, both are read as that one."
            )
    if len(found) < 2:
        only = f"the label `{shown(min(found))}`" if found else "an empty label"
        raise ConfigError(f"Every row has {only}. Set data.label to a column of two classes or more.")
    if sorted(map(loosely, own)) == sorted(spellings):
        return tuple(spellings[loosely(name)] for name in own)
    return tuple(sorted(found, key=int if all(re.fullmatch(r"-?\d{1,18}", name) for name in found) else None))


def refuse_other_tasks(found: Mapping[str, str], own: Sequence[str]) -> None:
    """Tags or scores would each become a class of their own, unless the model's ``own`` classes are those."""
    if sorted(map(loosely, own)) == sorted(map(loosely, found)):
        return
    odd, kind = _first_with_tags(found), "several tags. Set model.task=multi_label"
    if odd is None and all(re.fullmatch(r"-?\d{1,18}([.,]\d+)?", name) for name in found):
        odd = next((name for name in found if not name.lstrip("-").isdigit()), None)
        kind = "a score. Set model.task=regression"
    if odd:
        raise ConfigError(
            f"{found[odd]} has the label `{shown(odd)}`, which looks like {kind}. "
            "If it is one class, list the classes in data.labels=[...]."
        )


def by_given_names(found: Mapping[str, str], given: Sequence[str]) -> dict[str, str]:
    """Files often hold each class as its place in a list of names, from 0. ``given`` is that list."""
    names = {str(number): name for number, name in enumerate(given)}
    is_numbered = found.keys() <= names.keys() and not any(name.lstrip("-").isdecimal() for name in given)
    return {names[name] if is_numbered else name: place for name, place in found.items()}


def numbers_of(found: Mapping[str, str], classes: Sequence[str]) -> list[int]:
    """The number among ``classes`` of each name that was found."""
    exact = {name: number for number, name in enumerate(classes)}
    loose = {loosely(name): number for name, number in exact.items()}
    for name, place in found.items():
        if loosely(name) not in loose:
            known = listed([shown(name) for name in classes], 20)
            raise ConfigError(
                f"{place} has the label `{shown(name)}`, which is none of {known}. "
                "Mend the row, or train with every class listed in data.labels=[...]."
            )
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
