"""What a job took and what its plan predicts: metrics for result.json, the plan in words, plan.json and plan.png."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from ..planning.operator_log import write_log
from ..runtime.runtime import Runtime
from ..spec.budget import MIB, format_bytes
from ..spec.options import MemoryOptions
from .budget import ProcessBudget
from .decision import Decision
from .limits import Limits

FORMAT = 1
_DRAWING_BYTES = 96 * 2**20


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


@dataclass
class Timings:
    """Seconds since the last reset."""

    base_compute: float = 0.0
    remat_compute: float = 0.0
    search: float = 0.0
    cost: float = 0.0


class Report:
    def __init__(self, runtime: Runtime, limits: Limits, options: MemoryOptions, times_all: bool) -> None:
        """With ``times_all``, every operator of a planned step is timed."""
        self._runtime, self._limits, self._options, self.times_all = runtime, limits, options, times_all
        self.minimum: int | None = None  # of the last plan or refusal
        self.has_stepped = False
        self._written_so_far = self._written_in_step = 0  # to the disk
        self._traced_peak = 0  # of the tensors, in real passes that had no plan

    def follow(self, decision: Decision) -> None:
        self.minimum = decision.minimum_bytes
        self._runtime.kernels.time_all(self.times_all)
        self._runtime.storages.times_replays = self.times_all

    def note_step(self) -> None:
        written = self._runtime.storages.tier.disk_write_bytes
        # The first step is not typical.
        self._written_in_step = written - self._written_so_far if self.has_stepped else 0
        self._written_so_far, self.has_stepped = written, True

    def disk_notice(self) -> str:
        """What the last step wrote to the disk, if anything, since that wears an SSD out."""
        if not self._written_in_step:
            return ""
        more = "budget" if self._runtime.device.torch_device.type == "cpu" else "budget or host_budget"
        return (
            f"A step writes {format_bytes(self._written_in_step)} to the spill file on the disk. What the page cache "
            f"passes on wears an SSD. A larger {more} writes less, and spill_dir picks the disk."
        )

    def usage(self) -> Usage:
        limits, runtime = self._limits, self._runtime
        peak = max(runtime.device.peak_bytes(), limits.dry_run_peak)
        usage = Usage(limits.budget_bytes, self.minimum, limits.process.floor or None, peak)
        if limits.decision:
            usage.predicted_peak_bytes = limits.predicted_peak
            usage.predicted_step_seconds = limits.decision.step_seconds
        if self.has_stepped or (limits.decision and self.times_all):
            usage.tensor_peak_bytes = max(runtime.ledger.peak_bytes, self._traced_peak)
        return usage

    def describe(self) -> str:
        """The plan that was followed last."""
        if self._limits.decision is None:
            return "There is no plan yet: tensors leave the device on demand."
        return f"{_describe(self._limits.decision, self.usage())}\n{self.disk_notice()}".rstrip()

    def write_plan(self, folder: Path, *, picture: bool = False) -> None:
        """Write the plan's files, if there is a plan yet."""
        if (decision := self._limits.decision) is None:
            return
        _write_json(decision, self.usage(), folder / "plan.json")
        if self._options.strategy.save_log:
            write_log(decision.problem.one_pass, folder / "operators.jsonl")
        if picture:
            self._limits.clear_space(_DRAWING_BYTES)
            _draw(decision, self.usage(), folder / "plan.png")

    def memory_now(self) -> int:
        return self._runtime.device.used_bytes()

    def tensor_bytes(self) -> int:
        """Bytes of the job's tensors that are on the device now."""
        with self._runtime.interceptor.paused():
            return self._runtime.ledger.resident_bytes

    def timings(self) -> Timings:
        runtime, ledger = self._runtime, self._runtime.ledger
        scoring = ledger.candidates.scoring_seconds if ledger.candidates else 0.0
        return Timings(runtime.kernels.seconds, runtime.storages.replay_seconds, ledger.search_seconds, scoring)

    def reset(self) -> None:
        """Start the tensors' peak and the timings anew."""
        runtime, ledger = self._runtime, self._runtime.ledger
        ledger.peak_bytes, self._traced_peak, ledger.forced_bytes = self.tensor_bytes(), 0, 0
        runtime.kernels.seconds = runtime.storages.replay_seconds = ledger.search_seconds = 0.0
        if ledger.candidates:
            ledger.candidates.scoring_seconds = 0.0

    def start_planned_peak(self) -> None:
        """The ledger's peak is held against the plan, so it must not be that of the pass that was traced for it."""
        ledger = self._runtime.ledger
        self._traced_peak, ledger.peak_bytes = max(self._traced_peak, ledger.peak_bytes), ledger.resident_bytes


def _describe(decision: Decision, usage: Usage) -> str:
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


def _write_json(decision: Decision, usage: Usage, file: Path) -> None:
    trace, plan = decision.problem.trace_of(decision.plan), decision.plan
    named = plan.absent | plan.named
    storages = {
        index: {"kind": storage.kind.value, "name": storage.name or None, "bytes": storage.nbytes}
        for index, storage in enumerate(trace.storages)
        if index in named
    }
    metrics = {name: value for name, value in asdict(usage).items() if name not in ("peak_bytes", "tensor_peak_bytes")}
    contents = {
        "format": FORMAT,
        **metrics,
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


def _draw(decision: Decision, usage: Usage, file: Path) -> None:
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
        return f"{size} more was taken before training, to start and to trace"
    return f"{size} of kernels' workspace and freed memory kept for reuse"
