"""The one routine for an elementwise optimizer update: small weights go in groups, and large ones in windows.

A call for each weight would cost the host more than a small weight's arithmetic does, and one call for all of them
would need every tensor on the device. Each element's result is independent of the others, so the bits are the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..residency.graph import Value
from ..residency.trace import PIECE
from .pieces import in_pieces
from .storages import Storages
from .writes import changing

# One weight, its gradient, and then its state. State of another shape, such as Adam's step, is a counter.
Operands = Sequence[Tensor]
_GRADIENT = 1
# Up to this size, loading a tensor whole costs less than going through it in windows.
_WORTH_LOADING = 256 * 2**10
# The bytes that a group may load, and take for temporaries. On a GPU each kernel launch is costly, so there the
# temporaries may take as much as a pass did.
_GROUP, _GROUP_ON_GPU = 2 * PIECE, 512 * 2**20


@dataclass(frozen=True, eq=False)
class Rule:
    """A function such as ``torch.optim.adam.adam``, which takes a list for each kind of operand, and its options."""

    function: Callable[..., object]
    options: dict[str, Any]
    filled: Sequence[bool]  # for each of its lists, whether these options use it
    temporaries: int  # the most tensors of a weight's size that it makes; none if it is fused

    @property
    def writes_gradient(self) -> bool:
        """A fused step unscales it, and a foreach step adds Nesterov's momentum to it."""
        return self.options.get("grad_scale") is not None or bool(self.temporaries and self.options.get("nesterov"))

    def apply(self, group: Sequence[Operands]) -> None:
        lists = map(list, zip(*group, strict=True))
        self.function(*(next(lists) if is_filled else [] for is_filled in self.filled), **self.options)


class Updater:
    """``add`` each weight, then ``flush``, with the runtime paused. ``storages`` is None if nothing is managed."""

    def __init__(self, storages: Storages | None, on_host: bool = False) -> None:
        """With ``on_host``, the host updates each weight that is on the slow tier or has state there."""
        self._storages, self._on_host = storages, on_host
        self._rule: Rule | None = None
        self._group: list[Operands] = []
        self._written: list[Value] = []
        self._read: list[Value] = []
        self._absent = self._workspace = 0  # bytes, of the group

    def add(self, rule: Rule, operands: Operands) -> None:
        if (storages := self._storages) is None:
            return self._in_windows(rule, operands)
        weight, persistent = operands[0], storages.ledger.persistent
        values = [storages.value_of(tensor, persistent) for tensor in operands]
        absent, workspace = _absent_bytes(values), rule.temporaries * weight.nbytes
        if rule is not self._rule or not self._fits(self._absent + absent, self._workspace + workspace):
            self.flush()
            absent = _absent_bytes(values)  # The group may have needed their room.
        stays_away = absent and (self._on_host or weight.nbytes > _WORTH_LOADING)
        if weight.numel() > 1 and (stays_away or not self._fits(absent, workspace)):
            self.flush()
            with changing(storages, [values[place] for place in _counters(operands)], self._factors(rule), 0):
                return self._in_windows(rule, operands)
        if not rule.writes_gradient:
            self._read.append(values.pop(_GRADIENT))
        self._rule = rule
        self._group.append(operands)
        self._written += values
        self._absent += absent
        self._workspace += workspace

    def flush(self) -> None:
        """Update the weights that wait in a group. What was loaded for that leaves again."""
        storages, rule, group = self._storages, self._rule, self._group
        if not (storages and rule and group):
            return
        written, read, workspace = self._written, self._read + self._factors(rule), self._workspace
        self._group, self._written, self._read, self._absent, self._workspace = [], [], [], 0, 0
        absent = [value for value in (*written, *read) if not value.resident]
        with changing(storages, written, read, workspace):
            rule.apply(group)
        group.clear()
        storages.collect()  # A gradient that has just died need not be saved.
        for value in absent:
            storages.ledger.spill(value)

    def _fits(self, absent: int, workspace: int) -> bool:
        assert self._storages
        ledger = self._storages.ledger
        spare = ledger.limit - ledger.resident_bytes
        if absent + workspace <= _GROUP:
            return not absent + workspace or absent + workspace * ledger.counts_workspace <= spare
        below_peak = min(spare, ledger.peak_bytes - ledger.resident_bytes, _GROUP_ON_GPU)
        return self._storages.device.overlaps and not absent and workspace <= below_peak

    def _factors(self, rule: Rule) -> list[Value]:
        """A learning rate may be a view of a larger storage, which can leave."""
        assert self._storages
        return [self._storages.value_of(item) for item in rule.options.values() if isinstance(item, Tensor)]

    def _in_windows(self, rule: Rule, operands: Operands) -> None:
        counters, read = _counters(operands), [] if rule.writes_gradient else [_GRADIENT]
        written = [place for place in range(len(operands)) if place not in counters + read]

        def compute(pieces: list[Tensor], is_last: bool) -> None:
            cut = dict(zip(written + read, pieces, strict=True))
            # Each call counts a step, so only the last one's count is kept. The host needs its counters with it.
            for place in counters:
                counter = operands[place].cpu() if pieces[0].is_cpu else operands[place]
                cut[place] = counter if is_last else counter.clone()
            rule.apply([[cut[place] for place in range(len(operands))]])
            for place in counters:
                if is_last and cut[place] is not operands[place]:
                    operands[place].copy_(cut[place])

        changed, unchanged = ([operands[place] for place in places] for places in (written, read))
        in_pieces(self._storages, changed, unchanged, compute, rule.temporaries, self._on_host)


def _counters(operands: Operands) -> list[int]:
    return [place for place, tensor in enumerate(operands) if tensor.shape != operands[0].shape]


def _absent_bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values if not value.resident)
