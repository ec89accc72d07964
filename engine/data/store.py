"""Sequences of tokens in files, read by position so that neither the data nor a mapping of it takes memory."""

import json
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy

from .cache import digest


@dataclass
class Tally:
    """What became of the rows that were read."""

    read: int = 0
    kept: int = 0
    cut: int = 0
    largest_token: int = 0
    longest_target: int = 0
    dropped: dict[str, list[Any]] = field(default_factory=dict)  # by reason: how many, and where the first stands
    classes: dict[str, str] = field(default_factory=dict)  # in order of appearance, each with its first place
    class_numbers: dict[str, int] = field(default_factory=dict)  # in that order
    marks: dict[str, str] = field(default_factory=dict)  # what numbers show of their decimal mark, and where
    listed_classes: list[str] = field(default_factory=list)  # in the order that the file gives them, if it does
    notes: dict[str, str] = field(default_factory=dict)  # for the summary, each with its first place
    encodings: dict[str, str] = field(default_factory=dict)  # of the files that are not Unicode
    example: str = ""

    def drop(self, reason: str, place: str) -> None:
        self.dropped.setdefault(reason, [0, place])[0] += 1


def write_tally(folder: Path, tally: Tally) -> None:
    (folder / "tally.json").write_text(json.dumps(asdict(tally)), encoding="utf-8")


def read_tally(folder: Path) -> Tally:
    return Tally(**json.loads((folder / "tally.json").read_bytes()))


def write_store(folder: Path, rows: Iterable[Sequence[numpy.ndarray]], tally: Tally) -> None:
    """Each row has one sequence or several, which are held out for validation together."""
    with ExitStack() as stack:
        values, starts, lengths, origins = (
            stack.enter_context((folder / name).open("wb")) for name in ("values", "starts", "lengths", "origins")
        )
        start = 0
        for row in rows:
            for sequence in row:
                values.write(sequence.astype("<i4").tobytes())
                starts.write(start.to_bytes(8, "little"))
                lengths.write(len(sequence).to_bytes(4, "little"))
                origins.write(tally.kept.to_bytes(4, "little"))
                start += len(sequence)
            tally.kept += 1
        starts.write(start.to_bytes(8, "little"))


class FileArray:
    """A file of numbers, of which a slice is read when it is asked for."""

    def __init__(self, path: Path, dtype: str) -> None:
        self._path, self._dtype = path, numpy.dtype(dtype)
        # Open from now on, so that emptying the cache does not end a run.
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return FileArray, (self._path, self._dtype.str)

    def __len__(self) -> int:
        return os.fstat(self._file).st_size // self._dtype.itemsize

    def __getitem__(self, part: slice) -> numpy.ndarray:
        size = self._dtype.itemsize
        return numpy.frombuffer(os.pread(self._file, size * (part.stop - part.start), size * part.start), self._dtype)


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tally = read_tally(folder)
        self._values, self._starts = FileArray(folder / "values", "<i4"), FileArray(folder / "starts", "<i8")

    def __getitem__(self, index: int) -> numpy.ndarray:
        start, end = self._starts[int(index) : int(index) + 2].tolist()
        return self._values[start:end].astype(numpy.int64)

    def lengths(self) -> numpy.ndarray:
        return numpy.fromfile(self._folder / "lengths", "<i4")

    def digest(self) -> str:
        """Of its tokens, wherever their files were."""
        return digest(self._folder / "values")

    def origins(self) -> numpy.ndarray:
        """For each sequence, the number of its row among those that were kept."""
        return numpy.fromfile(self._folder / "origins", "<i4")
