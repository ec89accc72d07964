"""Write a sweep's summary.csv, frontier.png and report.html from its result files."""

import base64
import html
from collections import Counter
from pathlib import Path
from string import Template

from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import replace_bytes

from ..jobs.console import say
from .folder import refuse_foreign_files
from .plots import frontier_png, losses_png, plans_png
from .rows import Row, are_plans, override_keys, read_rows, varying_keys
from .table import result_cells, short_table, terminal_table, write_summary

_TEMPLATE = Path(__file__).parent.parent / "report.html"


def report(folder: Path) -> None:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give the folder that `launch -m` printed.")
    rows = read_rows(folder)
    if not rows:
        raise ConfigError(f"{folder} holds no numbered run folders. Give the folder that `launch -m` printed.")
    refuse_foreign_files(folder)
    say(terminal_table(rows))
    try:
        write_summary(rows, folder / "summary.csv")
        frontier = plans_png(rows) if are_plans(rows) else frontier_png(rows)
        replace_bytes(folder / "frontier.png", frontier)
        replace_bytes(folder / "report.html", _page(folder, rows, frontier).encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Mend that, then run launch report.") from None
    say(f"\nsummary.csv, frontier.png and report.html are in {folder}")


def fastest(rows: list[Row], budget: str) -> Row | None:
    """The job with the most samples per second, of those that ran under the budget or were measured within it."""
    fitting = [row for row in rows if row.measured and (row.budget == budget or _within(row, budget))]
    return max(fitting, key=lambda row: row.result.samples_per_second or 0, default=None)


def _within(row: Row, text: str) -> bool:
    if "${" in text:  # It came from the environment, and was not stored.
        return False
    budget, result = parse_budget(text), row.result
    if budget.share is None:
        return budget.size is None or (result.peak_bytes or 0) <= budget.size
    plain = row.plain and row.plain.tensor_peak_bytes
    return bool(plain and result.tensor_peak_bytes and result.tensor_peak_bytes <= budget.share * plain)


def _page(folder: Path, rows: list[Row], frontier: bytes) -> str:
    keys = varying_keys(rows)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row.result.status for row in rows).items())
    problems = [f"Job {row.number}: {row.result.error}" for row in rows if row.result.error]
    jobs = _table(*short_table(rows)) + f"<ul>{''.join(f'<li>{html.escape(text)}</li>' for text in problems)}</ul>"
    if are_plans(rows):
        sections = {"Plans": jobs, "Predicted time": _image("Predicted time, a bar per job", frontier)}
    else:
        sections = {
            "The fastest job that fits each budget": _fastest_table(rows, keys),
            "Memory against time": _image("Measured peak memory against step time, a line per strategy", frontier),
            "Jobs": jobs,
            "Loss curves": _image("Training loss by step, for each job", losses_png(rows)),
        }
    return Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        title=html.escape(folder.resolve().name),
        counts=html.escape(f"{len(rows)} {'job' if len(rows) == 1 else 'jobs'}: {counts}"),
        shared=html.escape(rows[0].label([key for key in override_keys(rows) if key not in keys])),
        sections="\n".join(f"<h2>{heading}</h2>\n{body}" for heading, body in sections.items()),
    )


def _image(description: str, png: bytes) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _fastest_table(rows: list[Row], keys: list[str]) -> str:
    shown, lines = ["peak", "step", "slowdown"], []
    for budget in dict.fromkeys(row.budget for row in rows):
        best = fastest(rows, budget)
        if best is None:
            lines.append([budget, "", "no job ran within it", *[""] * len(shown)])
        else:
            settings = f"strategy={best.result.strategy} {best.label([key for key in keys if key != 'strategy'])}"
            lines.append([budget, str(best.number), settings, *(result_cells(best)[name] for name in shown)])
    return _table(["budget", "job", "settings", *shown], lines)


def _table(headings: list[str], lines: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f'<div class="scroll"><table>\n{line("th", headings)}{"".join(line("td", c) for c in lines)}</table></div>'
