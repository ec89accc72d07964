"""Decide whether a job's row-wise chains run in tiles or whole.

One pass shows the chains, and the next is traced in tiles. The whole operators would set the process's peak, so they
run only once they are chosen.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ..residency.trace import Trace
from ..runtime.tiling.rule import ChainFinder, Rule
from ..runtime.tiling.tiler import Tiler
from ..spec.budget import MIB
from .refusal import on_products


@dataclass
class Chains:
    """What the passes so far have shown. A pass is known by its ``entry``: its first module, or its loss function."""

    found: Rule | None = None
    _without: dict[Hashable, float] = field(default_factory=dict)  # by entry, the largest input that showed none
    _better_whole: dict[Hashable, float] = field(default_factory=dict)  # by entry, an input for which that is so

    def runs_whole(self, entry: Hashable, size: float) -> bool:
        """For a pass that is about to be traced."""
        return size <= max(self._better_whole.pop(entry, -1), self._without.get(entry, -1))

    def learn(self, finder: ChainFinder, entry: Hashable, size: float) -> None:
        self.found = finder.found
        if finder.found is None:
            self._without[entry] = size

    def trace_whole(self, entry: Hashable, size: float) -> None:
        self._better_whole[entry] = size


def plain_traces(traces: Sequence[Trace]) -> list[Trace]:
    """The same passes with no operator in tiles."""
    return [replace(trace.whole, number=trace.number) if trace.whole else trace for trace in traces]


def saving_by_products(found: Rule | None, tiler: Tiler) -> str:
    """A sentence for a refusal, or nothing if ``split_products`` would spare no tensor."""
    logits = 4 * found.elements if found and (found.widths or found.channels) and not found.splits_products else 0
    saved = max(logits, tiler.unsplit_bytes)
    return on_products(f"which saves up to {round(saved / MIB)}MiB") if saved else ""
