"""Where a model is cut and which stage holds what: plain data, decided by one process and sent to the others."""

from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Layout:
    order: list[int]  # the units' indices, in the order of first use
    names: list[str]  # in that order
    balance: list[int]
    holders: dict[str, list[int]]  # for each parameter and buffer, its stages; the first of them owns it
    skippable: list[str]
    mutable: list[str]  # buffers, tensor attributes and helper objects that a forward writes to
    first_reads: dict[str, int]  # for attributes that hold plain Python values, the first position that reads each
    draws_on_host: bool
    seconds: list[float] | None  # per unit, for one micro-batch
    ordinary_peak: int  # of the tensors under strategy=none, which is what a share of the budget is a share of

    def span(self, stage: int) -> range:
        edges = [0, *accumulate(self.balance)]
        return range(edges[stage], edges[stage + 1])

    def holders_of(self, name: str) -> list[int]:
        """Anything else that a module saves, such as its extra state, goes with the module's weights."""
        if name in self.holders:
            return self.holders[name]
        prefix = name[: name.rfind(".") + 1]
        return next((stages for other, stages in self.holders.items() if other.startswith(prefix)), [0])

    def stage_seconds(self, stage: int) -> float | None:
        return None if self.seconds is None else sum(self.seconds[position] for position in self.span(stage))

    def stage_names(self, stage: int) -> list[str]:
        return [self.names[position] for position in self.span(stage)]
