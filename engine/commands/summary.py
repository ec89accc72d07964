"""The few lines that end a job, and the record of what it ran on."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..memory.select import product_name
from ..spec.budget import format_bytes
from ..spec.result import Result


def training_summary(result: Result, folder: Path, share: float | None) -> str:
    quality = [
        _figure("loss {:.4f}", result.loss),
        _figure("valid loss: {:.4f}", result.val_loss),
    ]
    speed = [
        _figure("{:.3f} samples/sec", result.samples_per_second),
        _figure("{:.3f} sec/epoch (average)", result.seconds_per_epoch),
    ]
    lines = [
        _join(" | ", f"Trained {result.steps} steps with strategy={result.strategy}", *quality),
        _join(" | ", _figure("valid accuracy: {:.4f}", result.val_accuracy), _join(", ", *speed)),
        memory_summary(result, share),
        f"folder: {folder}",
    ]
    return _join("\n", *lines)


def memory_summary(result: Result, share: float | None) -> str:
    """``share`` is the budget's, if it was given as one."""
    budget = "budget" if share is None else f"budget ({share * 100:g}% of the tensors) as a whole process"
    sizes = {"peak memory": result.peak_bytes, "tensors": result.tensor_peak_bytes, budget: result.budget_bytes}
    return " | ".join(f"{name}: {format_bytes(size)}" for name, size in sizes.items() if size is not None)


def _figure(template: str, value: float | None) -> str:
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
