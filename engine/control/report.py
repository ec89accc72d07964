"""What a job took and what its plan predicts: metrics for result.json, the plan in words, plan.json and plan.png."""

import json
import logging
import math
import sys
from collections import deque
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter

from ..planning.operator_log import write_log
from ..runtime.runtime import Runtime
from ..spec.budget import Budget, format_bytes
from ..spec.errors import TightfitError
from ..spec.options import MemoryOptions
from ..spec.words import SECONDS_A_DAY, rough_bytes, rough_seconds
from .budget import ProcessBudget
from .decision import Decision, decide
from .limits import Limits
from .picture import draw

log = logging.getLogger(__name__)

FORMAT = 1
# A script that has not asked what it writes to the disk is told once it has written this much.
_WORTH_A_WARNING = 64 * 2**30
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
    predicted_host_bytes: int | None = None
    predicted_disk_bytes: int | None = None
    predicted_disk_write_bytes: int | None = None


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
        self._leanest: tuple[Decision, int] | None = None  # of a dry run in this process, with its floor
        self.has_stepped = False
        self._step_ends: deque[tuple[float, int]] = deque(maxlen=3)  # when, and the bytes written to the disk by then
        self._has_named_disk = False
        self._traced_peak = 0  # of the tensors, in real passes that had no plan

    def follow(self, decision: Decision) -> None:
        self.minimum = decision.minimum_bytes
        self._runtime.kernels.time_all(self.times_all)
        self._runtime.storages.times_replays = self.times_all

    def note_step(self) -> None:
        written, self.has_stepped = self._runtime.storages.tier.disk_write_bytes, True
        self._step_ends.append((perf_counter(), written))
        if written > _WORTH_A_WARNING and not self._has_named_disk and (notice := self.disk_notice()):
            log.warning(notice)

    def disk_notice(self) -> str:
        """What the last step wrote to the disk, since that wears an SSD out. The first two steps are not typical."""
        if len(self._step_ends) < 3:
            return ""
        seconds, written = (after - before for before, after in zip(*list(self._step_ends)[1:], strict=True))
        if not written:
            return ""
        self._has_named_disk = True
        written *= self._options.local_processes  # They share the disk.
        more = "budget" if self._runtime.device.torch_device.type == "cpu" else "budget or host_budget"
        return (
            f"A step writes {rough_bytes(written)} to the spill file on the disk, which is up to "
            f"{rough_bytes(written / seconds * SECONDS_A_DAY)} a day. An SSD is worn out after some hundreds of TiB. "
            f"A larger {more} writes less, and spill_dir picks the disk."
        )

    def usage(self) -> Usage:
        limits, runtime = self._limits, self._runtime
        peak = max(runtime.device.peak_bytes(), limits.dry_run_peak)
        usage = Usage(limits.budget_bytes, self.minimum, limits.process.floor or None, peak)
        if limits.decision:
            usage.predicted_peak_bytes = limits.predicted_peak
            step = limits.decision.step
            usage.predicted_step_seconds, usage.predicted_host_bytes = step.seconds, step.host_bytes
            usage.predicted_disk_bytes, usage.predicted_disk_write_bytes = step.disk_bytes, step.disk_write_bytes
        if self.has_stepped or (limits.decision and self.times_all):
            usage.tensor_peak_bytes = max(runtime.ledger.peak_bytes, self._traced_peak)
        return usage

    def describe(self) -> str:
        """The plan that was followed last."""
        if self._limits.decision is None:
            return "There is no plan yet: tensors leave the device on demand."
        return f"{_describe(self._limits.decision, self.usage())}\n{self.disk_notice()}".rstrip()

    def note_plan(self, decision: Decision) -> None:
        """A pass may be planned in tiles and then whole. The minimum budget is that of the first."""
        if self._leanest is None or decision.minimum_bytes < self._leanest[0].minimum_bytes:
            self._leanest = decision, self._limits.process.floor

    def describe_minimum(self) -> str:
        """What the minimum budget costs. That takes planning once more."""
        assert self._leanest and self.minimum
        problem, process = self._leanest[0].problem, ProcessBudget(self.minimum, floor=self._leanest[1])
        self._limits.make_space(problem.solver_bytes)
        try:
            decision = decide(problem, Budget(self.minimum), process, math.inf, 0)
        except TightfitError as refusal:  # The slow tiers may be too small for it.
            return f"at that minimum: {refusal}"
        return f"at that minimum: {_speed(decision)}, with {_tiers(decision)}"

    def write_plan(self, folder: Path) -> None:
        """Write the plan's files, if there is a plan yet."""
        if (decision := self._limits.decision) is None:
            return
        _write_json(decision, self.usage(), folder / "plan.json")
        if self._options.strategy.save_log:
            write_log(decision.problem.one_pass, folder / "operators.jsonl")

    def draw_plan(self, file: Path, model: str) -> None:
        assert self._limits.decision
        self._limits.clear_space(_DRAWING_BYTES)
        usage, hardware = self.usage(), self._options.hardware
        device = hardware.gpu or ("another GPU" if hardware.is_other_gpu else self._runtime.device.torch_device)
        draw(self._limits.decision, usage.floor_bytes or 0, usage.budget_bytes, f"{model} on {device}", file)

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
            f"predicted slowdown: {_speed(decision)}",
            *_machine(decision),
            f"offloading takes: {_tiers(decision)}",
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
        "predicted_upload_bytes": decision.step.uploaded_bytes,
        "predicted_download_bytes": decision.step.downloaded_bytes,
        "units": trace.units,
        **plan.as_json(),
        "storages": storages,
    }
    rows = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in contents.items()]
    file.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


def _speed(decision: Decision) -> str:
    return f"{decision.slowdown:.2f}x ({rough_seconds(decision.step_seconds)} a step)"


def _machine(decision: Decision) -> list[str]:
    """On a GPU, the rates that the prediction rests on, and what the plan asks of the link."""
    costs, step = decision.problem.costs, decision.step
    if not costs.overlaps:
        return []
    float32 = f" in 16 bits and {costs.card.flops('float32') / 1e12:.3g} in float32" if costs.card else ""
    disk = f", the disk at {costs.disk / 1e9:.3g} GB/s" if step.disk_bytes else ""
    lines = [
        f"simulated with: {costs.flops / 1e12:.3g} TFLOP/s{float32}, memory at {costs.memory / 1e9:.0f} GB/s, "
        f"uploads at {costs.upload / 1e9:.3g} and downloads at {costs.download / 1e9:.3g} GB/s{disk}"
    ]
    if step.uploaded_bytes:
        lines.append(
            f"each step uploads {rough_bytes(step.uploaded_bytes)} and downloads {rough_bytes(step.downloaded_bytes)}, "
            f"and its kernels wait {step.stalled_seconds:.2g} s for those"
        )
    return lines


def _tiers(decision: Decision) -> str:
    """What the plan takes beside the device. Writes are named, since they wear an SSD out."""
    step, ram = decision.step, "RAM" if decision.problem.costs.overlaps else "page cache"
    taken = [f"{rough_bytes(n)} of {tier}" for tier, n in ((ram, step.host_bytes), ("disk", step.disk_bytes)) if n]
    text = " and ".join(taken) + " and no disk" * (not step.disk_bytes) if taken else f"no {ram} and no disk"
    if step.disk_write_bytes:
        daily = rough_bytes(step.disk_write_bytes / step.seconds * SECONDS_A_DAY)
        return f"{text}, to which it writes {rough_bytes(step.disk_write_bytes)} a step and {daily} a day"
    return text + ", which it only reads" * bool(step.disk_bytes)


def _rest(decision: Decision, usage: Usage) -> str:
    """What the predicted peak holds beside the floor and the tensors."""
    peak, floor, outcome = usage.predicted_peak_bytes or 0, usage.floor_bytes or 0, decision.outcome
    size = format_bytes(max(peak - floor - outcome.peak, 0))
    unbounded = ProcessBudget(sys.maxsize, floor)
    if peak > unbounded.expected_peak(outcome.peak_with_workspace, decision.staying_bytes, decision.stranded_bytes):
        return f"{size} more was taken before training, to start and to trace"
    return f"{size} of kernels' workspace and freed memory kept for reuse"
