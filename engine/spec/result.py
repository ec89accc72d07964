"""result.json: what a job came to, written whatever happens. A value that does not apply is null."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from .budget import Budget, format_bytes
from .environment import conceal
from .paths import replace_text

FORMAT = 1


@dataclass
class Result:
    format: int = FORMAT
    status: str = "failed"  # ok, infeasible, unsupported, oom, failed or interrupted
    error: str | None = None
    exit_code: int = 1
    strategy: str | None = None
    steps: int = 0
    planned_steps: int | None = None  # of a script: those that followed a plan
    resumed_step: int | None = None  # of the checkpoint that the run began from
    saved_step: int | None = None  # of the last checkpoint
    loss: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)  # by val_NAME
    lower_is_better: list[str] = field(default_factory=list)  # those of the metrics that are errors, as val_loss is
    best_step: int | None = None  # with keep_best or patience, where the watched metric was best
    best_value: float | None = None
    stopped_early: bool = False
    step_seconds: float | None = None
    samples_per_second: float | None = None
    seconds_per_epoch: float | None = None
    budget_bytes: int | None = None
    minimum_budget_bytes: int | None = None
    floor_bytes: int | None = None
    peak_bytes: int | None = None
    worker_peak_bytes: int | None = None  # the largest of the data loader's processes
    tensor_peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    predicted_step_seconds: float | None = None
    predicted_slowdown: float | None = None  # only launch plan fills it
    predicted_host_bytes: int | None = None  # the peak of what the device keeps in RAM
    predicted_disk_bytes: int | None = None  # and on the disk
    predicted_disk_write_bytes: int | None = None  # in a step
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Result":
        return cls(**{own.name: saved[own.name] for own in fields(cls) if own.name in saved})

    def to_json(self) -> dict[str, Any]:
        """Each metric stands beside ``val_loss`` too."""
        return _finite(asdict(self) | self.metrics | {"error": self.error and conceal(self.error)})

    def metric(self, name: str) -> float | None:
        return self.to_json().get(name)

    def write(self, folder: Path) -> None:
        replace_text(folder / "result.json", json.dumps(self.to_json(), indent=2) + "\n")


def closing_line(result: Result, budget: Budget) -> str:
    """What a script took: its peak against its budget, and how many of its steps followed a plan."""
    limit = f"budget={budget}"
    if budget.size is None and result.budget_bytes:
        limit += f" ({format_bytes(result.budget_bytes)} for the process)"
    steps = f"{result.planned_steps} of {result.steps} steps followed a plan" if result.steps else "no training step"
    peak = format_bytes(result.peak_bytes or 0, round_up=True)
    return f"peak {peak} against {limit}; {'no model was found' if result.planned_steps is None else steps}"


def with_resume_advice(message: str, step: int, folder: object) -> str:
    message = message.rstrip()
    stop = "" if message.endswith((".", "?", "!")) else "."
    return f"{message}{stop} Step {step} is saved: continue with resume={folder}"


def _finite(value: Any) -> Any:
    """JSON has no NaN, and strict readers refuse a file that holds one."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
