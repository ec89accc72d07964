"""The ``expect.*`` gates: each holds one measured metric to a limit."""

import math
from dataclasses import dataclass

from tightfit.engine.spec.budget import format_bytes, parse_size
from tightfit.engine.spec.result import Result

from .spec import JobSpec

CHECK_FAILED = 4  # the exit code


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.passed else 'FAIL'} {self.name}: {self.detail}"


def check_gates(spec: JobSpec, result: Result, plain: Result | None) -> list[Check]:
    """A metric that was not measured fails its gate: passing would hide a broken job."""
    expect, checks = spec.config["expect"], []
    if expect["peak"] is not None:
        checks.append(_peak(expect["peak"], result, predicted=spec.command == "plan"))
    if expect["loss"] is not None:
        checks.append(_metric("loss", result.loss, expect["loss"], "the run has no finite loss"))
    for name in (name for name in spec.gates if name.startswith("val_")):
        needs = "a val split with class targets" if name == "val_accuracy" else "a val split"
        missing = f"the run has no validation {name.removeprefix('val_')}; give the data {needs}"
        at_least = name not in ("val_loss", *result.lower_is_better)
        checks.append(_metric(name, result.metric(name), expect[name], missing, at_least))
    if expect["slowdown"] is not None:
        missing = f"plain training gave no step time ({plain and (plain.error or plain.status)})"
        checks.append(_metric("slowdown", slowdown(result, plain), expect["slowdown"], missing))
    return checks


def slowdown(result: Result, plain: Result | None) -> float | None:
    if plain is None or not plain.step_seconds or not result.step_seconds:
        return None
    return result.step_seconds / plain.step_seconds


def _peak(limit: str, result: Result, predicted: bool) -> Check:
    peak = result.predicted_peak_bytes if predicted else result.peak_bytes
    if peak is None:
        return Check("expect.peak", False, f"the run has no peak to hold to the limit of {limit}")
    found = f"{'predicted' if predicted else 'measured'} {format_bytes(peak, round_up=True)}"
    return Check("expect.peak", peak <= parse_size(limit, "expect.peak"), f"{found}, and the limit is {limit}")


def _metric(name: str, value: float | None, limit: float, missing: str, at_least: bool = False) -> Check:
    bound = f"the limit is {'at least' if at_least else 'at most'} {limit:g}"
    if value is None or not math.isfinite(value):
        return Check(f"expect.{name}", False, f"{bound}, but {missing}")
    return Check(f"expect.{name}", value >= limit if at_least else value <= limit, f"measured {value:.6g}, and {bound}")
