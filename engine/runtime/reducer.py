"""What the runtime needs from whoever sends gradients to other processes while backward runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from ..residency.trace import Trace

if TYPE_CHECKING:
    from .gradients import Gradients
    from .runtime import Runtime


class Reducer(Protocol):
    reserved_bytes: int  # for its buckets, known from ``divide`` on

    def divide(self) -> None:
        """Leave the optimizer with this process's share. Called once the weights have shapes, before each plan."""

    def adapt(self, traces: Sequence[Trace], runtime: "Runtime", gradients: "Gradients") -> list[Trace]:
        """The traced passes, as they will be when their gradients are taken."""

    def take(self, weight: Tensor, gradient: Tensor) -> bool:
        """Take a weight's gradient, or decline, and it is kept as usual. The runtime is paused."""
