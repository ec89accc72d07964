"""The record of one operator call, and the interface through which a trace recorder is told of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..residency.graph import Recipe, Value
from ..residency.trace import Packing
from .estimates import Estimate
from .operators import OperatorInfo


@dataclass(slots=True)
class Event:
    info: OperatorInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Value]
    result: Any = None
    written: Sequence[Value] = ()
    side_effects: Sequence[Value] = ()
    made: Sequence[Value] = ()
    generator: torch.Generator | None = None  # that it draws from
    recipe: Recipe | None = None
    estimate: Estimate | None = None
    packing: Packing | None = None


class Observer(Protocol):
    def operator(self, event: Event) -> None: ...

    def gradient_ready(self, parameter: int, gradient: Sequence[Value]) -> None: ...

    def death(self, value: Value) -> None: ...

    def escape(self) -> None:
        """The model read a tensor's contents into Python."""
