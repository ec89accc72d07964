"""The sweep's table: in full as summary.csv, and in short for people."""

import csv
import io
import itertools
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
from tightfit.engine.spec.paths import replace_bytes
from tightfit.engine.spec.result import Result
from tightfit.engine.spec.words import SECONDS_A_DAY, read_scalar, rough_bytes, rough_seconds

from ..jobs.console import printable
from .rows import Row, override_keys, varying_keys


def write_summary(rows: list[Row], path: Path) -> None:
    keys = [key for key in override_keys(rows) if key != "strategy"]
    results = [row.result.to_json() for row in rows]
    # Each metric has a column of its own, and jobs may differ in them.
    fields = [name for name in dict.fromkeys(itertools.chain(*results)) if name not in ("metrics", "lower_is_better")]
    # `steps` and `loss` are both keys and results. The result keeps the name.
    headings = [f"override.{key}" if key in (*fields, "job", "slowdown") else key for key in keys]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, ["job", *headings, *fields, "slowdown"]))
    for row, result in zip(rows, results, strict=True):
        settings = [row.overrides.get(key) for key in keys]
        writer.writerow(map(_cell, [row.number, *settings, *map(result.get, fields), row.slowdown]))
    replace_bytes(path, text.getvalue().encode(errors="backslashreplace"))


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
    shown = [result_cells(row) for row in rows]
    names = dict.fromkeys(itertools.chain(*sorted(shown, key=len, reverse=True)))
    columns = [
        ("job", [str(row.number) for row in rows]),
        ("strategy", [row.result.strategy or "" for row in rows]),
        *((key, [row.overrides.get(key, "") for row in rows]) for key in keys),
        ("status", [row.result.status for row in rows]),
        *((name, [each.get(name, "") for each in shown]) for name in names),
    ]
    columns = [(name, cells) for name, cells in columns if any(cells)]
    return [name for name, _ in columns], [list(cells) for cells in zip(*(cells for _, cells in columns), strict=True)]


def result_cells(row: Row) -> dict[str, str]:
    result, refused = row.result, row.result.status == "infeasible"
    untimed = result.status == "ok" and not row.measured
    return {
        "peak": _size(result.peak_bytes if row.measured else None),
        "tensors": _size(result.tensor_peak_bytes if row.measured else None),
        **(_predicted_cells(result) if row.planned else {}),
        "step": _seconds(result.step_seconds),
        "slowdown": "" if row.slowdown is None else f"{row.slowdown:.2f}x",
        "final loss": _number(result.loss),
        "val_loss": _number(result.val_loss),
        "accuracy": "" if result.val_accuracy is None else f"{result.val_accuracy:.1%}",
        **{name: _number(value) for name, value in result.metrics.items() if name != "val_accuracy"},
        "minimum": _size(
            result.minimum_budget_bytes if refused or untimed else None,
            round_up=True,
        ),
    }


def _predicted_cells(result: Result) -> dict[str, str]:
    """Earlier releases predicted only the peak and the step."""
    written, step = result.predicted_disk_write_bytes, result.predicted_step_seconds
    sizes = {
        "RAM": result.predicted_host_bytes,
        "disk": result.predicted_disk_bytes,
        "written a day": written / step * SECONDS_A_DAY if written and step else None,
    }
    return {
        "budget size": _size(result.budget_bytes),
        "predicted peak": _size(result.predicted_peak_bytes),
        "predicted step": _seconds(step),
        "against plain": "" if result.predicted_slowdown is None else f"{result.predicted_slowdown:.2f}x",
        "epoch": "" if result.seconds_per_epoch is None else rough_seconds(result.seconds_per_epoch),
        **{name: rough_bytes(size) if size else "" for name, size in sizes.items()},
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


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _size(size: int | None, round_up: bool = False) -> str:
    return "" if size is None else format_bytes(size, round_up)


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
