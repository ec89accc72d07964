"""What the operator at each position of a pass took the last time, and whether that bounds what it takes now.

A batch that is shorter than an earlier one runs the same operators on smaller tensors. Its estimates are then taken
from the table, where asking PyTorch's shape functions would cost many times the operator itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .estimates import Estimate
from .operators import SCALARS, OperatorInfo
from .storages import Storages

# Arguments for which a smaller number never means a larger result.
_SIZES = frozenset({"size", "sizes", "shape", "input_sizes", "output_size", "end", "pad", "repeats", "split_sizes"})
# Libraries choose among algorithms by shape, so a smaller input may need more workspace.
_NOT_MONOTONE = ("conv", "rnn")

# One item per argument: ``Layout`` for a tensor, a list for a list, and otherwise the argument itself.
Signature = list[Any]
Layout = tuple[torch.Size, torch.dtype]


@dataclass(slots=True)
class Entry:
    info: OperatorInfo
    signature: Signature
    estimate: Estimate
    admitted: Signature = field(init=False)  # the last signature that was found to be within the entry's
    writes: bool = field(init=False)

    def __post_init__(self) -> None:
        self.admitted, self.writes = self.signature, self.info.changes_arguments

    def admits(self, signature: Signature, keywords: dict[str, Any]) -> bool:
        """Like ``bounds``, and remembered: a model's blocks share their entries."""
        if is_bounded := self.bounds(signature, keywords):
            self.admitted = signature
        return is_bounded

    def bounds(self, signature: Signature, keywords: dict[str, Any]) -> bool:
        """Whether a call with this signature needs no more memory than the entry's did."""
        info = self.info
        if len(signature) != len(self.signature) or any(word in info.base for word in _NOT_MONOTONE):
            return False
        for place, (now, then) in enumerate(zip(signature, self.signature, strict=True)):
            if now == then:
                continue
            if type(now) is not type(then):
                return False
            if type(now) is tuple:
                if not _is_smaller(now, then):
                    return False
            elif not (info.is_pointwise or _is_within(now, then, _name(info, place, len(signature), keywords))):
                return False
        return True


def signature_of(items: Sequence[Any], storages: Storages, are_written: bool) -> Signature | None:
    """None unless every tensor among the items is ready."""
    signature: Signature = []
    for item in items:
        if type(item) in SCALARS:
            signature.append(item)
        elif isinstance(item, Tensor):
            if not storages.is_ready(item, are_written) or item.is_nested:
                return None
            signature.append((item.shape, item.dtype))
        elif type(item) is list and (inner := signature_of(item, storages, are_written)) is not None:
            signature.append(inner)
        else:
            return None
    return signature


def _name(info: OperatorInfo, place: int, count: int, keywords: dict[str, Any]) -> str:
    positional = count - len(keywords)
    return info.argument_names[place] if place < positional else list(keywords)[place - positional]


def _is_smaller(now: Layout, then: Layout) -> bool:
    # An empty input is left out, since reducing it can give a result that is not empty.
    return now[1] is then[1] and len(now[0]) == len(then[0]) and all(map(int.__le__, now[0], then[0])) and all(now[0])


def _is_within(now: Any, then: Any, name: str) -> bool:
    if type(now) is not type(then):
        return False
    if type(now) is list:
        return len(now) == len(then) and all(a == b or _is_within(a, b, name) for a, b in zip(now, then, strict=True))
    if type(now) is tuple:
        return _is_smaller(now, then)
    return type(now) is int and name in _SIZES and 0 <= now <= then
