"""The sweep's table: in full as summary.csv, and in short for people."""

import csv
import dataclasses
import io
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tightfit.engine.spec.budget import format_bytes
from tightfit.engine.spec.result import Result

from ..config.yaml_file import read_scalar
from ..jobs.console import printable
from .rows import Row, override_keys, varying_keys

_FIELDS = [field.name for field in dataclasses.fields(Result)]


def write_summary(rows: list[Row], path: Path) -> None:
    keys = [key for key in override_keys(rows) if key != "strategy"]
    # `steps` and `loss` are both keys and results. The result keeps the name.
    headings = [f"override.{key}" if key in (*_FIELDS, "job", "slowdown") else key for key in keys]
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, ["job", *headings, *_FIELDS, "slowdown"]))
        for row in rows:
            settings = [row.overrides.get(key) for key in keys]
            figures = [getattr(row.result, name) for name in _FIELDS]
            writer.writerow(map(_cell, [row.number, *settings, *figures, row.slowdown]))


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe keeps it text."""
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) and isinstance(read_scalar(value), str):
        return f"'{value}"
    return value


def short_table(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Headings and cells, without the columns that are empty throughout."""
    keys = [key for key in varying_keys(rows) if key != "strategy"]
    columns = [
        ("job", [str(row.number) for row in rows]),
        ("strategy", [row.result.strategy or "" for row in rows]),
        *((key, [row.overrides.get(key, "") for row in rows]) for key in keys),
        ("status", [row.result.status for row in rows]),
        *((name, [figures(row)[name] for row in rows]) for name in figures(rows[0])),
    ]
    columns = [(name, cells) for name, cells in columns if any(cells)]
    return [name for name, _ in columns], [list(cells) for cells in zip(*(cells for _, cells in columns), strict=True)]


def figures(row: Row) -> dict[str, str]:
    result, refused = row.result, row.result.status == "infeasible"
    planned = result.status == "ok" and not row.measured
    return {
        "peak": _size(result.peak_bytes if row.measured else None),
        "tensors": _size(result.tensor_peak_bytes if row.measured else None),
        "predicted": _size(result.predicted_peak_bytes if planned else None),
        "step": _seconds(result.step_seconds),
        "slowdown": "" if row.slowdown is None else f"{row.slowdown:.2f}x",
        "final loss": "" if result.loss is None else f"{result.loss:.4g}",
        "accuracy": "" if result.val_accuracy is None else f"{result.val_accuracy:.1%}",
        "minimum": _size(result.minimum_budget_bytes if refused or planned else None, round_up=True),
    }


def terminal_table(rows: list[Row]) -> str:
    headings, cells = short_table(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(heading), overflow="fold")
    for line in cells:
        table.add_row(*(Text(printable(cell)) for cell in line))  # Text, or rich would read [brackets] as markup
    page = io.StringIO()
    Console(file=page, width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 400).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _size(size: int | None, round_up: bool = False) -> str:
    return "" if size is None else format_bytes(size, round_up)


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
