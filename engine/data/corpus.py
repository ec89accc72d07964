"""What ``data=chat`` and ``data=table`` share: encode files once, hold some rows out, and say what was read."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy

from ..spec.errors import ConfigError
from .cache import cached, digest
from .checks import require_fractions
from .files import encoding_of, kind_of, require_encoding
from .records import ARROW_KINDS, Columns, Record, read_records, shown
from .sources import Sources, find_sources
from .store import Store, Tally, write_store

Encode = Callable[[Iterator[Record], Tally], Iterable[Sequence[numpy.ndarray]]]
Item = TypeVar("Item")

USUAL_VAL_FRACTION, MOST_HELD_OUT = 0.05, 1000
# Text beyond this many characters per token of a row is not tokenized, since it would be cut anyway.
CHARACTERS_PER_TOKEN = 32
_GROUP_CHARACTERS = 1 << 16  # a tokenizer takes a few hundred bytes per character while it works
_WIDTH_STEP = 8
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Part:
    """Some of a store's sequences."""

    store: Store
    numbers: numpy.ndarray
    rows: int  # of the files, that they came from

    def lengths(self) -> numpy.ndarray:
        return self.store.lengths()[self.numbers]


class Corpus:
    """Checks its keys and finds the files when it is made, which is before anything slow."""

    def __init__(
        self,
        path: object,
        val_path: object,
        val_fraction: float | None,
        subset: object,
        split: object,
        encoding: object,
    ) -> None:
        if val_fraction is not None:
            require_fractions("data", val_fraction=val_fraction)
        if val_fraction and val_path is not None:
            raise ConfigError("data.val_path and data.val_fraction both say what to validate on. Remove one.")
        self._encoding = None if encoding is None else require_encoding(encoding)
        self._sources: Sources = find_sources(path, val_path, subset, split, wants_own_val=val_fraction is None)
        if encoding is not None and {*map(kind_of, self._sources.train + self._sources.val)} <= {*ARROW_KINDS}:
            raise ConfigError(
                f"data.encoding={encoding} is for JSON and CSV files, and {path} has none. Set it to null."
            )
        self._fraction = val_fraction
        self._names = [path, path if val_path is None else val_path]
        self.stores: list[Store] = []

    def encode(self, columns: Columns, encode: Encode, settings: Sequence[Any]) -> dict[str, Part]:
        """``settings`` are all that ``encode`` depends on."""
        code = [digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
        for name, files in zip(self._names, (self._sources.train, self._sources.val), strict=True):
            if files:
                key = [code, self._encoding, *settings, [(str(file), digest(file)) for file in files]]
                self.stores.append(Store(cached(key, partial(self._fill, files, columns, encode))))
                if not self.stores[-1].tally.kept:
                    raise ConfigError(f"{name} has no row to use. {_outcome(name, self.stores[-1].tally)}")
        parts = [_part(store, numpy.ones(store.tally.kept, bool)) for store in self.stores]
        if len(parts) == 1:
            parts = self._held_out(self.stores[0]) or parts
        return dict(zip(("train", "val"), parts, strict=False))

    def summary(self, parts: dict[str, Part], *more: str) -> str:
        lines = [_outcome(name, store.tally) for name, store in zip(self._names, self.stores, strict=False)]
        if self._sources.unused:
            lines.append(f"Not used: {listed(self._sources.unused)}.")
        guessed = [f"{file} as {name}" for store in self.stores for file, name in store.tally.encodings.items()]
        if guessed:
            lines.append(f"Not Unicode, and read by a guess that data.encoding overrides: {listed(guessed)}.")
        validating = f"{parts['val'].rows:,}" if "val" in parts else "none"
        lines.append(f"Training on {counted(parts['train'].rows, 'row')}, validating on {validating}.")
        return "\n".join([*lines, *filter(None, more), self.stores[0].tally.example])

    @property
    def largest_token(self) -> int:
        return max(store.tally.largest_token for store in self.stores)

    def _fill(self, files: list[Path], columns: Columns, encode: Encode, folder: Path) -> None:
        tally = Tally()

        def records() -> Iterator[Record]:
            for file in files:
                encoding = self._encoding or ("utf-8" if kind_of(file) in ARROW_KINDS else encoding_of(file))
                if not (self._encoding or encoding.startswith("utf")):
                    tally.encodings[shown(file.name)] = encoding
                for record in read_records(file, encoding, columns):
                    tally.read += 1
                    yield record

        write_store(folder, encode(records(), tally), tally)

    def _held_out(self, store: Store) -> list[Part]:
        """The same rows whatever the job's seed, so that the runs of a sweep can be compared."""
        rows = store.tally.kept
        if self._fraction is None:
            count = min(int(rows * USUAL_VAL_FRACTION), MOST_HELD_OUT)
        else:
            count = min(max(round(rows * self._fraction), bool(self._fraction)), rows - 1)
        held = numpy.zeros(rows, bool)
        held[random.Random(0).sample(range(rows), count)] = True
        return [_part(store, ~held), _part(store, held)] if count else []


def _part(store: Store, chosen: numpy.ndarray) -> Part:
    return Part(store, numpy.flatnonzero(chosen[store.origins()]).astype(numpy.int32), int(chosen.sum()))


def _outcome(name: object, tally: Tally) -> str:
    dropped = "; ".join(f"{count:,} {reason}, the first at {place}" for reason, (count, place) in tally.dropped.items())
    return (
        f"Read {counted(tally.read, 'row')} from {name}: {tally.cut:,} cut to data.length, "
        f"{tally.read - tally.kept:,} dropped{f' ({dropped})' if dropped else ''}."
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], limit: int = _NAMES_SHOWN) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def in_groups(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """As many at a time as keep a tokenizer's threads busy in little memory."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        if (size := size + characters(item) + 32) >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def padded_width(longest: int, limit: int) -> int:
    """Few distinct widths mean few kernels to choose and compile, and this step suits a GPU's matrix units."""
    return min(-(-longest // _WIDTH_STEP) * _WIDTH_STEP, limit)
