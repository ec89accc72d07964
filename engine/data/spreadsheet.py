"""Write a CSV file that a spreadsheet opens as it is: in the right encoding, and with no cell taken for a formula."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .records import distinct

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.,]+([eE][+-]?\d+)?%?")


class Spreadsheet:
    """A copy of a table with columns added. One of its own that has such a name gets a number, as in ``score_2``."""

    def __init__(self, path: Path, own: Sequence[str], added: Sequence[str]) -> None:
        self._own, self._width = own, len(own) + len(added)
        self._file = path.open("w", encoding="utf-8-sig", errors="replace", newline="")  # Excel needs the mark.
        self._writer = csv.writer(self._file)
        self._write([*distinct([*added, *own])[len(added) :], *added])

    def add(self, rows: Iterable[Mapping[str, Any]], added: Iterable[Sequence[Any]]) -> None:
        for cells, values in zip(rows, added, strict=True):
            self._write([*(_own_text(cells.get(name)) for name in self._own), *map(as_text, values)])
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, texts: list[str]) -> None:
        guarded = ["'" * bool(_FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text)) + text for text in texts]
        self._writer.writerow(guarded + [""] * (self._width - len(texts)))


def as_text(value: Any) -> str:
    """A number that a model gave, with the digits that float32 has."""
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _own_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)
