"""``launch verify``: compare a run under a strategy with the same run under ``strategy=none``."""

import math
from pathlib import Path

from tightfit.engine.spec.budget import format_bytes, parse_budget
from tightfit.engine.spec.result import Result

from .folder import read_metrics
from .gates import Check
from .spec import JobSpec
from .tensors import Tolerance, difference, saved_tensors

_ROUNDING = {"fp32": Tolerance(1e-4, 1e-5), "fp16": Tolerance(1e-2, 1e-3), "bf16": Tolerance(2e-2, 2e-3)}
_PRECISION_OF = {"float16": "fp16", "bfloat16": "bf16"}  # by model.dtype


def compare(spec: JobSpec, result: Result, plain_folder: Path, plain: Result) -> list[Check]:
    tolerance = _tolerance(spec, result)
    return [
        compare_losses(spec.folder, plain_folder, tolerance),
        compare_tensors(spec.folder, plain_folder, tolerance),
        compare_peaks(spec, result, plain),
    ]


def verdict(spec: JobSpec, checks: list[Check], result: Result) -> str:
    """The last line, with the likeliest cause of a difference."""
    losses, tensors = checks[:2]
    if losses.passed and tensors.passed:
        return f"strategy={spec.strategy} gives the result of strategy=none. Both runs are in {spec.folder}"
    cause = "`launch verify strategy=none` shows whether the model repeats itself at all."
    if spec.config["strategy"].get("deferred_batch_norm"):
        cause = "strategy.deferred_batch_norm changes the running statistics by design, so compare without it."
    elif losses.passed and _tolerance(spec, result) and "betas" in spec.config["optimizer"]:
        cause = "Adam turns the rounding of a gradient near zero into a whole step, so compare with optimizer=sgd."
    elif spec.strategy == "none":
        cause = "The model or its data draws numbers that the seed does not fix."
    elif spec.strategy == "gpipe":
        cause = "Stages draw other random numbers than one process does, so compare with dropout off."
    return f"The runs differ. {cause} Both are in {spec.folder}"


def compare_losses(folder: Path, plain_folder: Path, tolerance: Tolerance | None) -> Check:
    ours, theirs = read_metrics(folder), read_metrics(plain_folder)
    compared = f"{len(ours)} steps {_standard(tolerance)}"
    if not ours or len(ours) != len(theirs):
        return Check("losses", False, f"{len(ours)} steps against {len(theirs)} under strategy=none")
    for row, plain_row in zip(ours, theirs, strict=True):
        if not _same(row["loss"], plain_row["loss"], tolerance):
            first = f"step {row['step']} is the first to differ: {row['loss']} against {plain_row['loss']}"
            return Check("losses", False, f"{compared}; {first}")
    return Check("losses", True, compared)


def compare_tensors(folder: Path, plain_folder: Path, tolerance: Tolerance | None) -> Check:
    ours, theirs = saved_tensors(folder), saved_tensors(plain_folder)
    name = "weights and buffers"
    if not ours or ours.keys() != theirs.keys():
        alone = min(ours.keys() ^ theirs.keys(), default=None)
        return Check(name, False, f"only one of the runs saved {alone}" if alone else "neither run saved any")
    differing = {key: found for key in theirs if (found := difference(ours[key], theirs[key], tolerance))}
    compared = f"{len(ours)} tensors {_standard(tolerance)}"
    if not differing:
        return Check(name, True, compared)
    key, how = next(iter(differing.items()))
    return Check(name, False, f"{compared}; {len(differing)} differ, the first is {key}, {how}")


def compare_peaks(spec: JobSpec, result: Result, plain: Result) -> Check:
    if result.peak_bytes is None or plain.peak_bytes is None:
        return Check("peak", False, "one of the runs measured none")
    detail = f"{format_bytes(result.peak_bytes)} against {format_bytes(plain.peak_bytes)} under strategy=none"
    share = parse_budget(spec.config["budget"]).share
    if share is not None and result.tensor_peak_bytes and plain.tensor_peak_bytes:
        taken = result.tensor_peak_bytes / plain.tensor_peak_bytes
        return Check("peak", taken <= share, f"{detail}; tensors take {taken:.1%}, and the budget is {share:.1%}")
    if result.budget_bytes is None:
        return Check("peak", True, detail)
    within = result.peak_bytes <= result.budget_bytes
    return Check("peak", within, f"{detail}, and the budget is {format_bytes(result.budget_bytes)}")


def _tolerance(spec: JobSpec, result: Result) -> Tolerance | None:
    on_cuda = str(result.hardware.get("device", "")).startswith("cuda")
    one_cpu_process = spec.strategy != "gpipe" and spec.config["nproc"] == 1 and not on_cuda
    if one_cpu_process and not spec.config["strategy"].get("split_products"):
        return None
    weights = _PRECISION_OF.get(str(spec.config["model"].get("dtype")), "fp32")
    return max(_ROUNDING[spec.config["precision"]], _ROUNDING[weights], key=lambda each: each.relative)


def _standard(tolerance: Tolerance | None) -> str:
    if tolerance is None:
        return "compared bit for bit with strategy=none"
    return f"compared with strategy=none to rounding (rtol {tolerance.relative:g}, atol {tolerance.absolute:g})"


def _same(ours: float | None, theirs: float | None, tolerance: Tolerance | None) -> bool:
    if tolerance is None or ours is None or theirs is None:
        return repr(ours) == repr(theirs)
    return math.isclose(ours, theirs, rel_tol=tolerance.relative, abs_tol=tolerance.absolute)
