"""The few lines that end a job, and the record of what it ran on."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

from ..memory.select import product_name
from ..spec.budget import format_bytes
from ..spec.job import Job
from ..spec.result import Result
from ..training.best import FOLDER as BEST_FOLDER
from ..training.console import describe_metrics


def training_summary(result: Result, job: Job, share: float | None) -> str:
    quality = [
        _formatted("loss {:.4f}", result.loss),
        _formatted("valid loss: {:.4f}", result.val_loss),
    ]
    speed = [
        _formatted("{:.3f} samples/sec", result.samples_per_second),
        _formatted("{:.3f} sec/epoch (average)", result.seconds_per_epoch),
    ]
    lines = [
        _join(" | ", f"{_trained(result)} with strategy={result.strategy}", *quality),
        _join(" | ", _formatted("valid accuracy: {:.4f}", result.val_accuracy), _join(", ", *speed)),
        describe_metrics(result.metrics),
        _best(result, job),
        memory_summary(result, share),
        f"folder: {job.folder}",
    ]
    return _join("\n", *lines)


def evaluation_summary(result: Result, job: Job, share: float | None) -> str:
    metrics = describe_metrics({"val_loss": result.val_loss, "val_accuracy": result.val_accuracy, **result.metrics})
    return _join("\n", f"Scored {job.weights} | {metrics}", memory_summary(result, share), f"folder: {job.folder}")


def _trained(result: Result) -> str:
    if result.resumed_step is None:
        return f"Trained {result.steps} steps"
    if result.resumed_step == result.steps:
        return f"Trained nothing more; the run stays at step {result.steps}"
    return f"Trained {result.steps - result.resumed_step} more steps, to step {result.steps},"


def _best(result: Result, job: Job) -> str:
    if result.best_step is None:
        return ""
    best = f"best {job.keep_best or 'val_loss'}: {result.best_value:.4f} at step {result.best_step}"
    return best + (f", kept in {job.folder / BEST_FOLDER}" if job.keep_best else "")


def memory_summary(result: Result, share: float | None) -> str:
    """``share`` is the budget's, if it was given as one."""
    budget = "budget" if share is None else f"budget ({share * 100:g}% of the tensors) as a whole process"
    sizes = {"peak memory": result.peak_bytes, "tensors": result.tensor_peak_bytes, budget: result.budget_bytes}
    return " | ".join(f"{name}: {format_bytes(size)}" for name, size in sizes.items() if size is not None)


def _formatted(template: str, value: float | None) -> str:
    return "" if value is None else template.format(value)


def _join(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    try:
        found["tightfit"] = metadata.version("tightfit")
    except metadata.PackageNotFoundError:
        found["tightfit"] = "unknown"
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    return found


def hardware(device: torch.device, processes: int) -> dict[str, Any]:
    return {
        "device": str(device),
        "name": product_name(device),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "processes": processes,
        "system": f"{platform.system()} {platform.machine()}",
    }
