"""The frontier's runs as a Markdown table and a picture."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

Row = dict[str, str]
PLAIN, NONE = "plain", "none"


@dataclass
class Summary:
    workload: str
    point: str
    label: str
    family: str
    note: str = ""  # why there are no figures
    peak: float = 0.0
    seconds: float = 0.0
    memory_ratio: float | None = None
    time_ratio: float | None = None
    exact: str = ""
    predicted_peak: str = ""
    predicted_seconds: str = ""


def summarize(rows: list[Row]) -> list[Summary]:
    """Of a point's repeats: the highest peak, the lowest time, since noise only adds to it, and the median ratio."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["workload"], row["point"]), []).append(row)
    found = {key: _summary(runs, groups) for key, runs in groups.items()}
    for summary in found.values():
        plain = found.get((summary.workload, PLAIN))
        if plain and not (plain.note or summary.note):
            summary.memory_ratio = summary.peak / plain.peak
            summary.time_ratio = summary.time_ratio or summary.seconds / plain.seconds
    order = [row["workload"] for row in rows]
    return sorted(found.values(), key=lambda summary: order.index(summary.workload))


def _summary(runs: list[Row], groups: dict[tuple[str, str], list[Row]]) -> Summary:
    summary = Summary(*(runs[0][key] for key in ("workload", "point", "label", "family")))
    if failed := [run for run in runs if run["status"] != "ok"]:
        summary.note = ": ".join(filter(None, (failed[0]["status"], failed[0]["error"])))
        return summary
    summary.peak = max(float(run["peak_mib"]) for run in runs)
    summary.seconds = min(float(run["step_seconds"]) for run in runs)
    summary.time_ratio = median(float(run["ratio"]) for run in runs) if runs[0]["ratio"] else None
    baseline = PLAIN if summary.family in ("peer", "fit") else NONE
    wanted = {run["digest"] for run in groups.get((summary.workload, baseline), []) if run["digest"]}
    if runs[0]["predicted_seconds"]:
        summary.predicted_peak = f"{float(runs[0]['predicted_peak_mib']):.0f}"
        summary.predicted_seconds = f"{float(runs[0]['predicted_seconds']):.3f}"
    if not runs[0]["digest"]:
        summary.exact = f"loss {runs[0]['loss']}"
    elif len(wanted) != 1:
        summary.exact = "baseline varies" if wanted else "no baseline"
    elif summary.point == baseline:
        summary.exact = "baseline"
    else:
        summary.exact = "yes" if {run["digest"] for run in runs} == wanted else "no"
    return summary


def table(summaries: list[Summary]) -> str:
    heads = ["peak MiB", "predicted", "peak / plain", "step s", "predicted", "step / plain", "exact"]
    lines = [["workload", "point", *heads], ["---"] * (len(heads) + 2)]
    for s in summaries:
        memory, time = ("" if ratio is None else f"{ratio:.2f}" for ratio in (s.memory_ratio, s.time_ratio))
        figures = [f"{s.peak:.0f}", s.predicted_peak, memory, f"{s.seconds:.3f}", s.predicted_seconds, time, s.exact]
        lines.append(
            [s.workload, s.label, *([*[""] * (len(heads) - 1), s.note.replace("|", "/")] if s.note else figures)]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(summaries: list[Summary], file: Path) -> None:
    """A panel for each workload. A hollow mark is a point that was not shown to be exact."""
    from matplotlib.figure import Figure

    shown = [s for s in summaries if s.time_ratio is not None]
    names = list(dict.fromkeys(s.workload for s in shown))
    if not names:
        return
    figure = Figure(figsize=(max(7, 5.5 * len(names)), 4.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        points = sorted((s for s in shown if s.workload == name), key=lambda s: s.peak)
        curve = [s for s in points if s.family == "auto"]
        axes.plot([s.memory_ratio for s in curve], [s.time_ratio for s in curve], color="tab:red", linewidth=1)
        for place, s in enumerate(points):
            color, marker = _STYLES[s.family][:2]
            fill = color if s.exact in ("yes", "baseline") else "none"
            spot = s.memory_ratio, s.time_ratio
            axes.scatter(*spot, marker=marker, facecolors=fill, edgecolors=color, zorder=3)
            offset = (0, -11 if place % 2 else 6)
            axes.annotate(s.label, spot, offset, textcoords="offset points", ha="center", fontsize=7, color=color)
        axes.set(title=name, xlabel="process peak / plain PyTorch", ylabel="step time / plain PyTorch")
        axes.margins(0.15)
        axes.grid(alpha=0.25)
    keys = [axes.scatter([], [], color=color, marker=marker, label=label) for color, marker, label in _STYLES.values()]
    keys.append(axes.scatter([], [], facecolors="none", edgecolors="black", label="hollow: not shown to be exact"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), fontsize=8, frameon=False)
    figure.savefig(file, dpi=120)


_STYLES = {
    "peer": ("dimgray", "s", "others"),
    "strategy": ("tab:blue", "^", "one strategy"),
    "auto": ("tab:red", "o", "auto"),
    "fit": ("tab:purple", "v", "auto, through fit"),
    "uncached": ("tab:orange", "D", "auto, no page cache"),
}
