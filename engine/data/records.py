"""Read the rows of JSON, CSV, Parquet and Arrow files one at a time, each with the place where it stands."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..spec.errors import ConfigError
from ..spec.text import open_text, reading
from .checks import import_extra
from .files import ARROW_KINDS, CSV_KINDS, kind_of

BROKEN_CHARACTER = re.compile("[\ud800-\udfff]")
ROW_CHARACTERS = 16_000_000  # the longest row
_TOO_LONG = f"a row is longer than {ROW_CHARACTERS:,} characters, or never ends. Split it, or close its quote."
_TITLE_LINES = 50  # how far down a table's header may stand
_BLOCK_CHARACTERS = 1 << 16
_BATCH_ROWS = 128
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_QUOTED = re.compile(r' *"[^"]*(""[^"]*)*"')


@dataclass(frozen=True)
class Columns:
    """What a reader is after. Names are folded."""

    layouts: tuple[tuple[str, ...], ...]  # a row has all the columns of one of these
    optional: tuple[str, ...]
    advice: str  # for a file that has none of the layouts
    keeps_cells: bool = False  # for a copy of the table: every column, and empty rows too

    @property
    def names(self) -> set[str]:
        return {*itertools.chain(*self.layouts), *self.optional}

    def layout_in(self, names: Collection[str]) -> tuple[str, ...] | None:
        return next((layout for layout in self.layouts if all(name in names for name in layout)), None)

    def missing(self, place: object, found: Iterable[str]) -> ConfigError:
        listed = ", ".join(shown(name, 40) for name in itertools.islice(filter(None, found), 30))
        return ConfigError(f"{place} has {f'the columns {listed}' if listed else 'no columns'}. {self.advice}")


@dataclass(frozen=True)
class Record:
    place: str
    fields: Mapping[str, Any]  # by folded name
    has_schema: bool = False  # then each object in it has the keys of all the others, as nulls
    classes: Mapping[str, list[str]] = field(default_factory=dict)  # by column, where the file lists them
    cells: Mapping[str, Any] = field(default_factory=dict)  # by the names as they are written, if they are kept

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.place}: {problem}")

    def text(self, value: Any, name: str) -> str:
        """A field as text with composed accents; empty if it has no value."""
        if value is None or value != value:
            return ""
        if isinstance(value, list | dict | bytes):
            raise self.error(f"{name} must be text, not {shown(value)}. Mend or remove the row.")
        text = str(value)
        if BROKEN_CHARACTER.search(text):
            raise self.error(f"{name} has a broken character. Mend it, or name the file's encoding in data.encoding.")
        return unicodedata.normalize("NFC", text)


def folded(name: object) -> str:
    """A name without the differences that typing makes."""
    return unicodedata.normalize("NFKC", str(name)).strip().lstrip("\ufeff").casefold()


def shown(value: object, limit: int = 60) -> str:
    """A user's value for one line of a terminal, which must not obey it."""
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number, as in ``score_2``."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        found[next(other for other in itertools.chain([name], numbered) if other not in found)] = None
    return list(found)


def read_records(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    with reading(path):
        if kind_of(path) in ARROW_KINDS:
            yield from _arrow_records(path, columns)
        else:
            with open_text(path, encoding) as stream:
                yield from (_csv_records if kind_of(path) in CSV_KINDS else _json_records)(path, stream, columns)


def _json_records(path: Path, stream: IO[str], columns: Columns) -> Iterator[Record]:
    for place, value in _json_values(path, stream):
        if not isinstance(value, dict):
            raise ConfigError(f"{place}: a row must be an object in braces, not {shown(value)}. {columns.advice}")
        fields = {folded(name): cell for name, cell in value.items()}
        if columns.layout_in(fields):
            yield Record(place, fields, cells=value)
            continue
        # Exports often wrap their rows, as in {"data": [...]}.
        lists = [cell for cell in value.values() if isinstance(cell, list) and cell]
        if len(lists) != 1 or not all(isinstance(row, dict) for row in lists[0]):
            raise columns.missing(place, value)
        for number, row in enumerate(lists[0], start=1):
            fields = {folded(name): cell for name, cell in row.items()}
            if not columns.layout_in(fields):
                raise columns.missing(place, value) if number == 1 else columns.missing(f"{place}, row {number}", row)
            yield Record(f"{place}, row {number}", fields, cells=row)


def _json_values(path: Path, stream: IO[str]) -> Iterator[tuple[str, Any]]:
    """The values of JSON Lines or the items of an array, however they are indented, holding one at a time.

    The json module parses each. pyarrow reads no arrays and wants one type a column; ijson refuses the NaN that
    Python writes, and its parsers either alter broken characters or keep the whole file in memory.
    """
    decode = json.JSONDecoder().raw_decode
    text, at, line, rows, in_array = "", 0, 1, 0, False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        at, line = start, line + text.count("\n", at, start)
        if at == len(text):
            text, at = stream.read(_BLOCK_CHARACTERS), 0
            if not text:
                break
        elif text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            place = f"{path}, line {line}" + f", row {rows + 1}" * in_array
            try:
                value, end = decode(text, at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error before the last line that was read is not for want of more text.
                if text.find("\n", error.pos) < 0:
                    if len(text) - at > ROW_CHARACTERS:
                        raise ConfigError(f"{place}: {_TOO_LONG}") from None
                    if more := stream.read(max(_BLOCK_CHARACTERS, len(text) - at)):
                        text, at = text[at:] + more, 0
                        continue
                lines = text.count("\n", at, error.pos)
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                cause += f" on line {line + lines}" if lines else ""
                near = shown(text[max(at, error.pos - 25) : error.pos + 25].strip())
                raise ConfigError(f"{place} is not valid JSON: {cause}, near `{near}`. Mend or remove it.") from None
            except (RecursionError, ValueError):
                raise ConfigError(f"{place} is nested too deeply or has an endless number. Remove it.") from None
            yield place, value
            at, line, rows = end, line + text.count("\n", at, end), rows + 1
    if in_array:
        raise ConfigError(f"{path} ends at line {line} without its closing ], as if cut short. Save it again.")


def _csv_records(path: Path, stream: IO[str], columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    lines = _lines(path, stream)
    above, header, dialect = _find_header(path, lines, columns)
    names = [folded(cell) for cell in header]
    if twice := [name for name in sorted(columns.names) if names.count(name) > 1]:
        raise ConfigError(f"{path}, line {above} has two columns named {twice[0]}. Rename one.")
    needed = max(map(names.index, columns.layout_in(names) or ())) + 1
    if dialect["delimiter"] == "\t":
        dialect["quoting"] = csv.QUOTE_NONE if _quotes_are_text(lines, len(names)) else csv.QUOTE_MINIMAL
        stream.seek(0)
        lines = itertools.islice(_lines(path, stream), above, None)
    reader, written, blank_rows = csv.reader(lines, strict=True, **dialect), distinct(header), 0
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ConfigError(
                f"{place} is not valid CSV: {error}. Put a text that has quotes in quotes, and double its own."
            ) from None
        if cells is None:
            return
        is_lone_cell = columns.keeps_cells and len(cells) == len(names) == 1  # which is a row even if it is ""
        if not ("".join(cells).strip() or is_lone_cell) or _repeats(cells, names):
            # A spreadsheet writes an empty cell of its only column as a blank line.
            blank_rows += columns.keeps_cells and max(len(cells), 1) == len(names) and not _repeats(cells, names)
            continue
        # Only those that a row follows, since spreadsheets leave empty ones at the end.
        yield from [Record(place, dict.fromkeys(names), cells=dict.fromkeys(written))] * blank_rows
        blank_rows = 0
        if len(cells) < needed or "".join(cells[len(names) :]).strip():
            raise ConfigError(
                f"{place} has {len(cells)} field{'s' * (len(cells) != 1)} where the header has {len(names)}. "
                f"Mend the row: a text with a line break or {dialect['delimiter']!r} in it must be in quotes."
            )
        kept = dict(itertools.zip_longest(written, cells[: len(names)])) if columns.keeps_cells else {}
        yield Record(place, dict(itertools.zip_longest(names, cells[: len(names)])), cells=kept)


def _quotes_are_text(lines: Iterable[str], width: int) -> bool:
    """Corpora are shipped as a row per line with no quoting, while spreadsheets and pandas quote as in CSV.

    Real quoting leaves a quote open between two tabs only around a tab or a line break, and that makes a ragged line.
    """
    stray, ragged, is_open = 0, 0, False
    for cells in (line.rstrip("\n").split("\t") for line in lines if line.strip()):
        if len(cells) != width:
            is_open = is_open or any('"' in cell for cell in cells)  # A row that is only short tells nothing.
            ragged += is_open
        else:
            is_open = any(cell.lstrip(" ").startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
            stray += is_open
    return stray > ragged


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Files that were joined repeat their header."""
    return len(cells) == len(names) and all(folded(cell) == name for cell, name in zip(cells, names, strict=True))


def _lines(path: Path, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, ROW_CHARACTERS), ""), start=1):
        if len(line) == ROW_CHARACTERS:
            raise ConfigError(f"{path}, line {number}: {_TOO_LONG}")
        yield line.lstrip("\ufeff")  # with which each of several joined files begins


def _find_header(path: Path, lines: Iterator[str], columns: Columns) -> tuple[int, list[str], dict[str, Any]]:
    """The first line that names the wanted columns, which also tells the separator. Titles above it are passed."""
    likeliest: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), start=1):
        dialects: list[dict[str, Any]] = [
            {"delimiter": mark, "skipinitialspace": f"{mark} " in line} for mark in ",;\t|"
        ]
        readings = [(next(csv.reader([line], **dialect), []), dialect) for dialect in dialects]
        for cells, dialect in sorted(readings, key=lambda reading: -len(reading[0])):
            if columns.layout_in([folded(cell) for cell in cells]):
                return number, cells, dialect
            named = [cell.strip() for cell in cells if cell.strip()]
            if len(likeliest) < min(len(named), 2):
                likeliest = named
    if likeliest:
        advice = "If those are values, the file has no header: add a first line that names its columns."
        raise ConfigError(f"{columns.missing(path, likeliest)} {advice}")
    raise ConfigError(f"{path} is empty. Save it again, or leave it out of the data.")


def _arrow_records(path: Path, columns: Columns) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "finetune", f"Reading {path.name}")
    try:
        with path.open("rb") as file:  # not mapped, or all that was read would count as the process's memory
            if kind_of(path) == ".arrow":
                schema, batches = _arrow_batches(arrow, file)
            else:
                parquet = import_extra("pyarrow.parquet", "finetune", f"Reading {path.name}")
                table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                schema, batches = table.schema_arrow, None
            wanted = [name for name in schema.names if columns.keeps_cells or folded(name) in columns.names]
            if not columns.layout_in([folded(name) for name in wanted]):
                raise columns.missing(path, schema.names)
            if batches is None:
                batches = table.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
            classes = _class_names(schema.metadata or {})
            rows = (row for batch in batches for row in batch.select(wanted).to_pylist())
            for number, row in enumerate(rows, start=1):
                row |= {name: _class_name(row[name], classes[folded(name)]) for name in row if folded(name) in classes}
                fields = {folded(name): value for name, value in row.items()}
                yield Record(f"{path}, row {number}", fields, has_schema=True, classes=classes, cells=row)
    except (arrow.ArrowException, UnicodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise ConfigError(f"{path} cannot be read: {shown(error, 200).rstrip('.')}. Save or fetch it again.") from None
    finally:
        arrow.default_memory_pool().release_unused()


def _arrow_batches(arrow: Any, file: io.BufferedReader) -> tuple[Any, Iterable[Any]]:
    """The datasets library writes Arrow's stream format, and pandas and Polars its file format."""
    if not file.peek().startswith(b"ARROW1"):
        stream = arrow.ipc.open_stream(file)
        return stream.schema, stream
    table = arrow.ipc.open_file(file)
    return table.schema, map(table.get_batch, range(table.num_record_batches))


def _class_name(value: Any, names: list[str]) -> Any:
    """-1 is a row without a class. Another tool may have put the names in and left the schema as it was."""
    if isinstance(value, list):
        return [_class_name(item, names) for item in value]
    if not isinstance(value, int):
        return value
    return names[value] if 0 <= value < len(names) else None


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """The datasets library stores a class as a number, and the names once, in the file's schema."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    items = {name: _item_feature(feature) for name, feature in features.items()}
    return {
        folded(name): item["names"]
        for name, item in items.items()
        if isinstance(item, dict) and item.get("_type") == "ClassLabel" and "names" in item
    }


def _item_feature(feature: Any) -> Any:
    """Of a column of lists, as tags are."""
    if isinstance(feature, list) and feature:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature
