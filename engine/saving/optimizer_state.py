"""Each weight's optimizer state, by the weight's name, whichever processes had it and whichever load it.

The state of a weight that ``shard=true`` cuts is saved as ranges, ``optimizer/NAME/KEY@START``, each by its owner.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed.sharding.shards import cut_of
from .model_part import ModelPart
from .tensor_file import Managed, Stored
from .values import pack, unpack

Ranges = list[tuple[int, Stored]]  # each with the element at which it starts


def save_states(part: ModelPart, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Call inside ``managed()``."""
    states = {}
    for name, parameter, _ in _parameters(part):
        if part.owns(name) and (state := part.optimizer.state.get(parameter)):
            own: dict[str, Tensor] = {}
            states[name], cut = pack(state, f"optimizer/{name}", own), cut_of(parameter)
            for key, tensor in own.items():
                tensors[f"{key}@{cut.span.start}" if cut and tensor.shape == parameter.shape else key] = tensor
    return states


def load_states(states: dict[str, Any], stored: Mapping[str, Stored], part: ModelPart, managed: Managed) -> None:
    ranges: dict[str, Ranges] = {}
    for key, entry in stored.items():
        whole, _, start = key.rpartition("@")
        if start.isdigit():
            ranges.setdefault(whole, []).append((int(start), entry))
    for name, parameter, group in _parameters(part):
        counts_on_host = not (group.get("fused") or group.get("capturable"))  # where torch.optim keeps `step`
        cut = cut_of(parameter)
        for key, value in states[name]["dict"] if name in states else ():
            tensor = value.get("tensor") if isinstance(value, dict) else None
            with managed():
                if tensor in ranges:
                    loaded = _read_range(ranges[tensor], parameter)
                elif cut and tensor and stored[tensor].shape == tuple(cut.weight.shape):
                    loaded = _read_range([(0, stored[tensor])], parameter)
                else:
                    loaded = unpack(value, stored, None if key == "step" and counts_on_host else parameter)
            part.optimizer.state[parameter][unpack(key, stored, None)] = loaded


def _parameters(part: ModelPart) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    """The optimizer's parameters, each with the name of the weight that it is or is cut from, and its group."""
    names: dict[Tensor, str] = {weight: name for name, weight in part.model.named_parameters()}
    for group in part.optimizer.param_groups:
        for parameter in group["params"]:
            if name := names.get(cut.weight if (cut := cut_of(parameter)) else parameter):
                yield name, parameter, group


def _read_range(ranges: Ranges, parameter: Tensor) -> Tensor:
    """The elements that go with the parameter, from however many files."""
    start = cut.span.start if (cut := cut_of(parameter)) else 0
    flat = torch.empty(parameter.numel(), dtype=ranges[0][1].dtype, device=parameter.device)
    for first, entry in ranges:
        low, high = max(first, start), min(first + entry.elements, start + len(flat))
        if low < high:
            entry.part(low - first, high - first).read_into(flat[low - start : high - start])
    shaped = flat.view(parameter.shape)
    return shaped if parameter.is_contiguous() else torch.empty_like(parameter, dtype=flat.dtype).copy_(shaped)
