"""The sweep's pictures: peak memory against step time, the loss curves, and the times that plans predict."""

import io
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tightfit.engine.spec.budget import MIB, format_bytes
from tightfit.engine.spec.words import rough_seconds

from ..jobs.console import printable
from ..jobs.folder import read_metrics
from .rows import Row, varying_keys

# Users' text may hold dollar signs, which would otherwise be typeset, or fail to be.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
_ALONG_A_LINE = ("budget", "slices", "stages")
_LEGEND_ENTRIES = 16
_LABELLED_POINTS = 40


def frontier_png(rows: list[Row]) -> bytes:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes("What memory costs", "Measured peak of the process (MiB)", "Time per step (ms)")
        keys = varying_keys(rows)
        along = [key for key in keys if key in _ALONG_A_LINE]
        apart = [key for key in keys if key not in (*along, "strategy")]
        series = defaultdict(list)
        for row in rows:
            series[f"{row.result.strategy} {row.label(apart)}".strip()].append(row)
        fastest = min(map(_pace, series.values()))
        for (name, members), colour in zip(series.items(), _colours(), strict=False):
            _draw_line(axes, name, members, along if len(rows) <= _LABELLED_POINTS else [], colour, fastest)
        for (name, members), colour in zip(series.items(), _colours(), strict=False):
            _draw_refusals(axes, name, members, colour)
        _draw_plain(axes, rows)
        axes.margins(x=0.08, y=0.15)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        return _png(axes, "" if any(row.measured for row in rows) else "No job measured a step.")


def plans_png(rows: list[Row]) -> bytes:
    """A bar for each job: its epoch, which compares batch sizes fairly, or else its step."""
    keys, planned = varying_keys(rows), [row for row in rows if row.planned]
    by_epoch = all(row.result.seconds_per_epoch for row in planned)
    rows = rows[:_LABELLED_POINTS]
    times = [(row.result.seconds_per_epoch if by_epoch else row.result.predicted_step_seconds) or 0 for row in rows]
    unit, length = ("hours", 3600) if max(times) > 7200 else ("seconds", 1)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes(f"Predicted time of {'an epoch' if by_epoch else 'a step'}", unit, "")
        bars = axes.barh(range(len(rows)), [time / length for time in times])
        notes = [rough_seconds(time) if time else row.result.status for row, time in zip(rows, times, strict=True)]
        axes.bar_label(bars, notes, padding=3, fontsize=9)
        axes.set_yticks(range(len(rows)), [_shortened(f"{row.number}: {row.label(keys)}", 90) for row in rows], size=8)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        return _png(axes, "")


def losses_png(rows: list[Row]) -> bytes:
    """Jobs with the very same losses share a curve, since they would hide each other."""
    curves = defaultdict(list)
    for row in rows:
        points = tuple((line["step"], line["loss"]) for line in read_metrics(row.folder) if line["loss"] is not None)
        if points:
            curves[points].append(row)
    keys = varying_keys(rows)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes("Loss", "Step", "Training loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for (points, members), colour in zip(curves.items(), _colours(), strict=False):
            numbers = ", ".join(str(row.number) for row in members)
            name = f"job {numbers} {members[0].label(keys)}" if len(members) == 1 else f"identical in jobs {numbers}"
            axes.plot(*zip(*points, strict=True), color=colour, marker="." if len(points) < 30 else "", label=name)
        return _png(axes, "" if curves else "No job recorded a loss.")


def _draw_line(axes: Axes, name: str, rows: list[Row], along: list[str], colour: str, fastest: float) -> None:
    points = sorted(
        ((row.result.peak_bytes or 0) / MIB, (row.result.step_seconds or 0) * 1000, index)
        for index, row in enumerate(rows)
        if row.measured and not row.is_plain
    )
    if points:
        axes.plot([x for x, _, _ in points], [y for _, y, _ in points], marker="o", color=colour, label=name)
    # The fastest line is labelled below and the others above, since neighbours often meet.
    offset = (0, -14) if _pace(rows) == fastest else (0, 7)
    for x, y, index in points:
        text = " ".join(rows[index].label([key]).removeprefix("budget=") for key in along).strip()
        axes.annotate(text, (x, y), offset, textcoords="offset points", ha="center", fontsize=8, color=colour)


def _pace(rows: list[Row]) -> float:
    times = [row.result.step_seconds or 0 for row in rows if row.measured and not row.is_plain]
    return sum(times) / len(times) if times else math.inf


def _draw_refusals(axes: Axes, name: str, rows: list[Row], colour: str) -> None:
    refused = [row for row in rows if row.result.status == "infeasible" and row.result.minimum_budget_bytes]
    if refused:
        minimum = min(row.result.minimum_budget_bytes or 0 for row in refused)
        budgets = ", ".join(dict.fromkeys(row.budget for row in refused))
        label = f"{name}: {budgets} infeasible, needs {format_bytes(minimum, round_up=True)}"
        axes.axvline(minimum / MIB, color=colour, linestyle=":", label=label)


def _draw_plain(axes: Axes, rows: list[Row]) -> None:
    plain = [row.result for row in rows if row.measured and row.is_plain]
    plain += [row.plain for row in rows if row.plain]
    points = {((result.peak_bytes or 0) / MIB, (result.step_seconds or 0) * 1000) for result in plain}
    if points:
        axes.plot(*zip(*points, strict=True), "k*", markersize=14, label="plain training")
    if len(points) == 1:
        axes.axhline(points.pop()[1], color="black", linewidth=0.6, linestyle="--")


def _shortened(label: str, most: int = 60) -> str:
    return printable(label if len(label) <= most else f"{label[: most // 2 - 2]}...{label[2 - most // 2 :]}")


def _colours() -> Iterator[str]:
    return itertools.cycle(colormaps["tab10"].colors)  # type: ignore[attr-defined]


def _axes(title: str, x: str, y: str) -> Axes:
    axes = Figure(figsize=(8.5, 5), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontweight="bold")
    axes.grid(alpha=0.25)
    axes.ticklabel_format(useOffset=False)
    return axes


def _png(axes: Axes, notice: str) -> bytes:
    figure = axes.get_figure(root=True)
    assert figure is not None
    handles, labels = axes.get_legend_handles_labels()
    if len(handles) > _LEGEND_ENTRIES:  # keep the last, which is plain training
        del handles[_LEGEND_ENTRIES - 1 : -1], labels[_LEGEND_ENTRIES - 1 : -1]
    if handles:
        labels = list(map(_shortened, labels))
        figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    axes.text(0.5, 0.5, notice, transform=axes.transAxes, ha="center")
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
