"""The executor for a pass that has no plan and is not traced. It recomputes what the RAM tier has no room for."""

from collections.abc import Sequence

from ..residency.graph import Value
from .executor import Executor


class OnDemand(Executor):
    runs_a_pass = True

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        return self.kernels.are_real and self.ledger.wants_recipes()
