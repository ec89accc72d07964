"""A decided plan for people to read: its text, plan.json and plan.png."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from ..spec.budget import MIB, format_bytes
from .decision import Decision
from .process_budget import ProcessBudget

FORMAT = 1


@dataclass
class Usage:
    """The memory fields of result.json."""

    budget_bytes: int | None = None
    minimum_budget_bytes: int | None = None
    floor_bytes: int | None = None
    peak_bytes: int | None = None
    tensor_peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    predicted_step_seconds: float | None = None


def describe(decision: Decision, usage: Usage) -> str:
    peak, floor = format_bytes(usage.predicted_peak_bytes or 0), format_bytes(usage.floor_bytes or 0)
    tensors, plain = format_bytes(decision.outcome.peak), format_bytes(decision.problem.plain.ordinary.peak)
    return "\n".join(
        [
            *decision.plan.lines,
            f"predicted peak: {peak} (floor {floor}; tensors {tensors}, against {plain} in plain training; "
            f"{_rest(decision, usage)})",
            f"predicted slowdown: {decision.slowdown:.2f}x ({usage.predicted_step_seconds:.3g} s a step)",
            *_link(decision),
            f"minimum budget: {format_bytes(decision.minimum_bytes, round_up=True)}",
        ]
    )


def write_json(decision: Decision, usage: Usage, file: Path) -> None:
    trace, plan = decision.problem.trace_of(decision.plan), decision.plan
    named = plan.absent | plan.named
    storages = {
        index: {"kind": storage.kind.value, "name": storage.name or None, "bytes": storage.nbytes}
        for index, storage in enumerate(trace.storages)
        if index in named
    }
    figures = {name: value for name, value in asdict(usage).items() if name not in ("peak_bytes", "tensor_peak_bytes")}
    contents = {
        "format": FORMAT,
        **figures,
        "predicted_tensor_peak_bytes": decision.outcome.peak,
        "predicted_slowdown": decision.slowdown,
        "predicted_upload_bytes": decision.outcome.uploaded_bytes,
        "predicted_download_bytes": decision.outcome.downloaded_bytes,
        "units": trace.units,
        **plan.as_json(),
        "storages": storages,
    }
    rows = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items()]
    file.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


def draw(decision: Decision, usage: Usage, file: Path) -> None:
    from matplotlib.figure import Figure

    floor = usage.floor_bytes or 0
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    curves = {
        "plain training": decision.problem.plain.ordinary,
        f"strategy={decision.problem.options.name}": decision.outcome,
    }
    for (label, outcome), colour in zip(curves.items(), ("0.6", "C0"), strict=True):
        axes.plot([(floor + nbytes) / MIB for nbytes in outcome.timeline], label=label, color=colour, linewidth=1)
    axes.axhline(floor / MIB, color="0.3", linestyle=":", label="floor")
    top = 1.25 * (floor + decision.problem.plain.ordinary.peak)
    if usage.budget_bytes:
        where = "" if usage.budget_bytes < top else ", off the chart"
        label = f"budget ({format_bytes(usage.budget_bytes)}{where})"
        axes.axhline(usage.budget_bytes / MIB, color="C3", linestyle="--", label=label)
    axes.set(xlabel="operator of the step", ylabel="predicted memory (MiB)", ylim=(0, top / MIB))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, dpi=110)


def _link(decision: Decision) -> list[str]:
    """On a GPU, the rates that the prediction rests on, and what the plan asks of the link."""
    costs, outcome = decision.problem.costs, decision.outcome
    if not costs.overlaps:
        return []
    rates = (
        f"simulated with: {costs.flops / 1e12:.3g} TFLOP/s, memory at {costs.memory / 1e9:.0f} GB/s, "
        f"uploads at {costs.upload / 1e9:.3g} and downloads at {costs.download / 1e9:.3g} GB/s"
    )
    copies = (
        f"each step uploads {format_bytes(outcome.uploaded_bytes)} and downloads "
        f"{format_bytes(outcome.downloaded_bytes)}, and its kernels wait {outcome.stalled_seconds:.2g} s for those"
    )
    return [rates, copies] if outcome.uploaded_bytes else [rates]


def _rest(decision: Decision, usage: Usage) -> str:
    """What the predicted peak holds beside the floor and the tensors."""
    peak, floor, outcome = usage.predicted_peak_bytes or 0, usage.floor_bytes or 0, decision.outcome
    size = format_bytes(max(peak - floor - outcome.peak, 0))
    unbounded = ProcessBudget(sys.maxsize, floor)
    if peak > unbounded.expected_peak(outcome.peak_with_workspace, decision.staying_bytes, decision.mapped_bytes):
        return f"{size} more was taken before training, to start and to profile"
    return f"{size} of kernels' workspace and freed memory kept for reuse"
