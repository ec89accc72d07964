"""What the data options that read text share: encode files once, hold some rows out, and say what was read."""

import random
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy

from ..spec.errors import ConfigError
from ..spec.progress import stage
from .cache import cached, digest
from .checks import require_fractions
from .files import ARROW_KINDS, encoding_of, kind_of, require_encoding
from .records import Columns, Record, read_records, shown
from .sources import TABLES, Selection, find_sources
from .store import Store, Tally, read_tally, write_store, write_tally

Encode = Callable[[Iterator[Record], Tally], Iterable[Sequence[numpy.ndarray]]]
Files = Iterable[tuple[Path, str]]  # each with its encoding
Item = TypeVar("Item")

USUAL_VAL_FRACTION, MOST_HELD_OUT = 0.05, 1000
# Text beyond this many characters per token of a row is not tokenized, since it would be cut anyway.
CHARACTERS_PER_TOKEN = 32
_GROUP_CHARACTERS = 1 << 16  # a tokenizer takes a few hundred bytes per character while it works
_WIDTH_STEP = 8
_NAMES_SHOWN = 5
_ENCODING_CODE = ("data/*.py", "tasks/*.py", "spec/text.py")  # What is cached depends on it.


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
        selection: Selection = TABLES,
    ) -> None:
        if val_fraction is not None:
            require_fractions("data", val_fraction=val_fraction)
        if val_fraction and val_path is not None:
            raise ConfigError("data.val_path and data.val_fraction both say what to validate on. Remove one.")
        self._encoding = None if encoding is None else require_encoding(encoding)
        self._sources = find_sources(path, val_path, subset, split, val_fraction is None, selection)
        if encoding is not None and {*map(kind_of, self._sources.train + self._sources.val)} <= {*ARROW_KINDS}:
            raise ConfigError(
                f"data.encoding={encoding} is for JSON, CSV and text files, and {path} has none. Set it to null."
            )
        self._fraction = val_fraction
        self._names = [path, path if val_path is None else val_path]
        self.tallies: list[Tally] = []

    def prepare(self, write: Callable[[Files, Tally, Path], None], settings: Sequence[Any]) -> list[Path]:
        """The cached folders that ``write`` fills from the training files and, if any, the validation files.

        ``settings`` are all else that it depends on.
        """

        def fill(files: list[Path], folder: Path) -> None:
            tally = Tally()
            with stage("Tokenizing", lambda: counted(tally.read, "row") if tally.read else ""):
                write(((file, self._encoding_of(file, tally)) for file in files), tally, folder)
            write_tally(folder, tally)

        engine = Path(__file__).parents[1]
        code = [digest(file) for part in _ENCODING_CODE for file in sorted(engine.glob(part))]
        folders = []
        for files in filter(None, (self._sources.train, self._sources.val)):
            # A pipe can be read only once, so what it gives is never found again.
            contents = [(str(file), digest(file) if file.is_file() else uuid.uuid4().hex) for file in files]
            folders.append(cached([code, self._encoding, *settings, contents], partial(fill, files)))
        self.tallies = [read_tally(folder) for folder in folders]
        return folders

    def encode(self, columns: Columns, encode: Encode, settings: Sequence[Any]) -> dict[str, Part]:
        """For data whose rows stay apart."""

        def write(files: Files, tally: Tally, folder: Path) -> None:
            write_store(folder, encode(records_in(files, columns, tally), tally), tally)

        stores = [Store(folder) for folder in self.prepare(write, settings)]
        for name, tally in zip(self._names, self.tallies, strict=False):
            if not tally.kept:
                raise ConfigError(f"{name} has no row to use. {_outcome(name, tally)}")
        parts = [_part(store, numpy.ones(store.tally.kept, bool)) for store in stores]
        if len(parts) == 1:
            parts = self._held_out(stores[0]) or parts
        return dict(zip(("train", "val"), parts, strict=False))

    def records(self, columns: Columns) -> Iterator[Record]:
        """The rows as they are, for whoever needs no tokens kept."""
        tally = Tally()
        yield from records_in(((file, self._encoding_of(file, tally)) for file in self._sources.train), columns, tally)
        self.tallies = [Tally(encodings=tally.encodings)]

    @property
    def files(self) -> list[Path]:
        return self._sources.train + self._sources.val

    def notes(self) -> list[str]:
        """What became of the files and their rows."""
        lines = [_outcome(name, tally) for name, tally in zip(self._names, self.tallies, strict=False) if tally.read]
        if self._sources.unused:
            lines.append(f"Not used: {listed(self._sources.unused)}.")
        if guessed := [f"{file} as {name}" for tally in self.tallies for file, name in tally.encodings.items()]:
            lines.append(f"Not Unicode, and read by a guess that data.encoding overrides: {listed(guessed)}.")
        return lines + [f"{note}, as at {place}." for note, place in self.tallies[0].notes.items()]

    def summary(self, parts: dict[str, Part], *more: str) -> str:
        validating = f"{parts['val'].rows:,}" if "val" in parts else "none"
        sizes = f"Training on {counted(parts['train'].rows, 'row')}, validating on {validating}."
        return "\n".join([*self.notes(), sizes, *filter(None, more), self.tallies[0].example])

    @property
    def largest_token(self) -> int:
        return max(tally.largest_token for tally in self.tallies)

    def _encoding_of(self, file: Path, tally: Tally) -> str:
        encoding = self._encoding or encoding_of(file)
        if not (self._encoding or encoding.startswith("utf")):
            tally.encodings[shown(file.name)] = encoding
        return encoding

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


def records_in(files: Files, columns: Columns, tally: Tally) -> Iterator[Record]:
    for file, encoding in files:
        for record in read_records(file, encoding, columns):
            tally.read += 1
            yield record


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
