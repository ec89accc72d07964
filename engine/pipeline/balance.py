"""Balance the layers of an ``nn.Sequential`` over partitions, by measured time or size.

Each layer is measured on a copy of itself, so the caller's weights, buffers, gradients, mode, placement and random
state stay as they were, and only one layer is on the device at a time.
"""

import copy
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ..batches.containers import map_tensors, tensors_in
from ..compat.dispatch import DispatchMode
from ..compat.modules import BatchNorm
from ..compat.versions import warn_if_untested
from ..planning.partition import partition

Value = Tensor | tuple[Tensor, ...]
Device = torch.device | int | str
_ROWS = 2  # batch norm cannot train on one row of flat features


def balance_by_time(
    partitions: int, module: nn.Sequential, sample: Value, *, timeout: float = 1.0, device: Device = "cuda"
) -> list[int]:
    """Return the layer counts that make the slowest partition's forward and backward fastest.

    After one sweep to warm up, the model is swept until ``timeout`` seconds have passed, and at least once.
    """
    place = _checked(partitions, module, device)
    if any(parameter.grad is not None for parameter in module.parameters()):
        raise ValueError("some parameter already has gradient; call module.zero_grad() before balancing")
    with _forked_random_state(place), torch.enable_grad():
        _time_layers(module, sample, place)
        deadline = time.perf_counter() + timeout
        sweeps = [_time_layers(module, sample, place)]
        while time.perf_counter() < deadline:
            sweeps.append(_time_layers(module, sample, place))
    return partition([int(sum(seconds) * 1e6) for seconds in zip(*sweeps, strict=True)], partitions)


def balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: Value,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: Device = "cuda",
) -> list[int]:
    """Return the layer counts that make the largest partition's memory smallest.

    ``input`` is a whole mini-batch, of which two rows are run. A layer costs its activations for one of ``chunks``
    micro-batches, plus ``param_scale`` times its parameters: 2 for SGD, 3 with momentum, 4 for Adam.
    """
    place = _checked(partitions, module, device)
    if chunks < 1 or param_scale < 0:
        raise ValueError(f"chunks must be at least 1 and param_scale at least 0, not {chunks} and {param_scale}")
    batch = next((len(tensor) for tensor in tensors_in(input) if tensor.dim()), 0)
    if batch == 0:
        raise ValueError("input must be a mini-batch: a tensor, or a tuple of tensors, with at least one row")
    rows = min(batch, _ROWS)
    value = map_tensors(input, lambda tensor: tensor[:rows] if tensor.dim() else tensor)
    if rows == 1 and any(isinstance(inner, BatchNorm) for inner in module.modules()):
        rows, value = 2, map_tensors(value, lambda tensor: torch.cat([tensor] * 2) if tensor.dim() else tensor)
    costs = []
    with _forked_random_state(place), torch.enable_grad():
        for layer in _sandboxed(module, place):
            value = _fresh(value, place)
            with _NewStorages() as made:
                value = layer(value)
            weights = sum(parameter.nbytes for parameter in layer.parameters())
            costs.append(int(made.bytes_alive(place) / rows * batch / chunks + weights * param_scale))
    return partition(costs, partitions)


def _checked(partitions: int, module: nn.Sequential, device: Device) -> torch.device:
    warn_if_untested()
    if not isinstance(module, nn.Sequential):
        raise TypeError(f"module must be an nn.Sequential, not {type(module).__name__}")
    if not 1 <= partitions <= len(module):
        raise ValueError(f"partitions must be from 1 to the module's {len(module)} layers, not {partitions}")
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} needs a GPU and none is available; pass device='cpu'")
    return place


def _forked_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def _sandboxed(module: nn.Sequential, device: torch.device) -> Iterator[nn.Module]:
    for layer in module:
        yield copy.deepcopy(layer).to(device).train()


def _fresh(value: Any, device: torch.device) -> Any:
    """A copy that is cut off from earlier layers, and is no leaf, so that a layer may overwrite it."""
    return map_tensors(value, lambda t: t.detach().to(device).requires_grad_(t.requires_grad).clone())


def _time_layers(module: nn.Sequential, value: Any, device: torch.device) -> list[float]:
    seconds = []
    for layer in _sandboxed(module, device):
        value = _fresh(value, device)
        started = _now(device)
        value = layer(value)
        outputs = [tensor for tensor in tensors_in(value) if tensor.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, [tensor.detach() for tensor in outputs])
        seconds.append(_now(device) - started)
    return seconds


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class _NewStorages(DispatchMode):
    """Notes each storage that an operator allocates, without keeping it alive."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[StorageWeakRef, str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = self._storages((args, kwargs))
        self._made += [(ref, *facts) for ref, facts in self._storages(result).items() if ref not in given]
        return result

    @staticmethod
    def _storages(value: Any) -> dict[StorageWeakRef, tuple[str, int]]:
        storages = (tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided)
        return {StorageWeakRef(storage): (storage.device.type, storage.nbytes()) for storage in storages}

    def bytes_alive(self, device: torch.device) -> int:
        # CUDA's allocator hands out whole blocks of 512 bytes.
        block = 512 if device.type == "cuda" else 1
        sizes = (size for ref, kind, size in self._made if kind == device.type and not ref.expired())
        return sum(-(-size // block) * block for size in sizes)
