"""result.json: what a job came to, written whatever happens. A figure that does not apply is null."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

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
    loss: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    step_seconds: float | None = None
    samples_per_second: float | None = None
    seconds_per_epoch: float | None = None
    budget_bytes: int | None = None
    minimum_budget_bytes: int | None = None
    floor_bytes: int | None = None
    peak_bytes: int | None = None
    tensor_peak_bytes: int | None = None
    predicted_peak_bytes: int | None = None
    predicted_step_seconds: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        # JSON has no NaN, and strict readers refuse a file that holds one.
        fields = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in asdict(self).items()}
        replace_text(folder / "result.json", json.dumps(fields, indent=2) + "\n")
