"""Turn the `device` key into a Device."""

import os

import torch

from ..errors import ConfigError
from .cpu import Cpu
from .cuda import Cuda
from .device import Device


def select_device(name: str) -> Device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return Cpu()
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or (number and not number.isdigit()):
        raise ConfigError(f"device={name} is not known. Use auto, cpu, cuda or cuda:N.")
    if not count:
        raise ConfigError(f"device={name} needs a CUDA GPU, and PyTorch finds none. Use device=cpu or device=auto.")
    # Unless told which, the processes of one job take a GPU each.
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= count:
        raise ConfigError(
            f"device={name} needs CUDA GPU {index}, but only 0 to {count - 1} are visible. "
            "Name one of those, or start fewer processes."
        )
    return Cuda(torch.device("cuda", index))
