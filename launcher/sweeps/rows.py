"""A sweep as rows, read from the files in its folder and from nothing else."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tightfit.engine.spec.result import Result

from ..jobs.baseline import baseline_path
from ..jobs.folder import read_result
from ..jobs.gates import CHECK_FAILED, slowdown

NOT_RUN = "not_run"


@dataclass
class Row:
    number: int
    folder: Path
    result: Result
    overrides: dict[str, str] = field(default_factory=dict)
    workload: str = ""
    budget: str = "auto"
    is_sharded: bool = False
    plain: Result | None = None  # the same workload under strategy=none, unsharded

    @property
    def is_plain(self) -> bool:
        return self.result.strategy == "none" and not self.is_sharded

    @property
    def measured(self) -> bool:
        """It trained to the end, though it may have missed a gate."""
        finished = self.result.status == "ok" or self.result.exit_code == CHECK_FAILED
        return finished and bool(self.result.peak_bytes and self.result.step_seconds)

    @property
    def planned(self) -> bool:
        """It has predictions, and took no step."""
        return bool(self.result.predicted_peak_bytes and not self.measured and self.result.status == "ok")

    @property
    def slowdown(self) -> float | None:
        return slowdown(self.result, self.plain) if self.measured else None

    def label(self, keys: list[str]) -> str:
        return " ".join(f"{key}={self.overrides[key]}" for key in keys if key in self.overrides)


def read_rows(folder: Path) -> list[Row]:
    numbered = [path for path in folder.iterdir() if path.is_dir() and path.name.isascii() and path.name.isdigit()]
    rows = [row for path in sorted(numbered, key=lambda path: int(path.name)) if (row := _read_row(path))]
    plain = {row.workload: row.result for row in rows[::-1] if row.measured and row.is_plain}
    for row in rows:
        found = plain.get(row.workload) or read_result(baseline_path(folder, row.workload))
        row.plain = found if found and found.step_seconds and found.status != "interrupted" else None
    return rows


def are_plans(rows: list[Row]) -> bool:
    return any(row.planned for row in rows) and not any(row.measured for row in rows)


def varying_keys(rows: list[Row]) -> list[str]:
    """The overrides that tell the rows apart."""
    return [key for key in override_keys(rows) if len({row.overrides.get(key) for row in rows}) > 1]


def override_keys(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.overrides))


def _read_row(folder: Path) -> Row | None:
    result = read_result(folder / "result.json")
    try:
        job = json.loads((folder / ".hydra" / "job.json").read_text(encoding="utf-8"))
        result = result or Result(status=NOT_RUN, strategy=job["strategy"])
        result.strategy = result.strategy or job["strategy"]
        recorded = [job[key] for key in ("overrides", "workload", "budget")] + [job.get("sharded", False)]
        return Row(int(folder.name), folder, result, *recorded)
    except (OSError, ValueError, KeyError, TypeError):
        # CI artifacts often leave hidden folders out.
        return Row(int(folder.name), folder, result) if result else None
