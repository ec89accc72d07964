"""Turn the `device` key into a Device, and name the hardware behind one."""

import os
import platform

import torch

from ..spec.errors import ConfigError
from ..spec.spelling import setting
from .cpu import Cpu
from .cuda import Cuda
from .device import Device


def gpu_count(name: str) -> int:
    """How many a job with this ``device`` key can choose from."""
    return torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0


def name_for_process(name: str, local_rank: int, local_size: int) -> str:
    """The ``device`` key of one among a machine's several processes, which take a GPU each."""
    count = gpu_count(name)
    if name.startswith("cuda:") and local_size > 1:
        raise ConfigError(
            f"device={name} names one GPU for {local_size} processes. "
            "Use device=cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if 0 < count < local_size:
        raise ConfigError(
            f"The job has {local_size} processes on this machine and {count} GPUs. "
            "Lower nproc or stages, or use device=cpu."
        )
    return f"cuda:{local_rank}" if count and name in ("auto", "cuda") else name


def select_device(name: str) -> Device:
    count = gpu_count(name)
    if name == "cpu" or (name == "auto" and not count):
        return Cpu()
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or (number and not number.isdigit()):
        raise ConfigError(f"device={name} is not known. Use auto, cpu, cuda or cuda:N.")
    if not count:
        given, cpu = setting("device", name), setting("device", "cpu")
        raise ConfigError(f"{given} needs a CUDA GPU, and PyTorch finds none. Use {cpu}, or leave device out.")
    # Unless told which, the processes of one job take a GPU each, and a script keeps the one that it has set.
    index = int(number or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if index >= count:
        raise ConfigError(
            f"device={name} needs CUDA GPU {index}, but only 0 to {count - 1} are visible. "
            "Name one of those, or start fewer processes."
        )
    return Cuda(torch.device("cuda", index))


def product_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()
