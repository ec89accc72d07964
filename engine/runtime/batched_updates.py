"""Update many weights in one call. A call costs the host more than a small weight's arithmetic does."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..residency.graph import Value
from ..residency.trace import PIECE
from .storages import Storages
from .updates import Group, existing_state, update_whole
from .writes import changing

# Up to this size, loading a tensor whole costs less than going through it in pieces.
_WORTH_LOADING = 256 * 2**10


class UpdateBatch:
    """Weights of one parameter group that wait for their update. Use it with the runtime paused."""

    def __init__(self, storages: Storages, optimizer: Optimizer) -> None:
        self._storages, self._ledger, self._optimizer = storages, storages.ledger, optimizer
        self._group: Group = {}
        self._weights: list[Tensor] = []
        self._written: list[Value] = []
        self._read: list[Value] = []
        self._absent_bytes = self._workspace = 0

    def add(self, group: Group, weight: Tensor) -> bool:
        """Take a weight's update, unless it is its first or has to go in pieces. ``run`` clears the gradient."""
        states, gradient, nbytes = existing_state(self._optimizer, group, weight), weight.grad, weight.nbytes
        if states is None or gradient is None or gradient.is_sparse or not (group["fused"] or nbytes <= PIECE):
            return False
        value_of, persistent = self._storages.value_of, self._ledger.persistent
        written, read = [value_of(tensor, persistent) for tensor in (weight, *states)], value_of(gradient, persistent)
        absent = _absent_bytes((*written, read))
        if absent and nbytes > _WORTH_LOADING:
            return False
        workspace = 0 if group["fused"] else 2 * nbytes
        if group is not self._group or not self._fits(self._absent_bytes + absent, self._workspace + workspace):
            self.run()
            if not self._fits(absent, workspace):
                return False
        self._group = group
        self._weights.append(weight)
        self._written += written
        self._read.append(read)
        self._absent_bytes += absent
        self._workspace += workspace
        return True

    def run(self) -> None:
        weights, written, read = self._weights, self._written, self._read
        self._weights, self._written, self._read = [], [], []
        workspace, self._absent_bytes, self._workspace = self._workspace, 0, 0
        if not weights:
            return
        absent = [value for value in (*written, *read) if not value.resident]
        with changing(self._storages, written, read, workspace):
            update_whole(self._optimizer, self._group, weights)
        for weight in weights:
            weight.grad = None
        self._storages.bury()
        for value in absent:
            self._ledger.spill(value)

    def _fits(self, absent: int, workspace: int) -> bool:
        ledger = self._ledger
        counted = absent + (workspace if ledger.counts_workspace else 0)
        return absent + workspace <= 2 * PIECE and ledger.resident_bytes + counted <= ledger.limit


def _absent_bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values if not value.resident)
