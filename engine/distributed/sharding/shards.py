"""Leave an optimizer with one process's share of its weights.

A weight that is owned whole stays in the optimizer as it is. For one that is cut, the optimizer gets a flat view of
this process's range, so it updates the weight in place and keeps state for that range alone.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...compat.tensors import storage_of
from ...runtime.operators import is_plain
from ...runtime.updates import is_streamable
from ...spec.errors import Unsupported
from ..reducing.schedule import Span
from .partition import Weight, partition


class Cut(NamedTuple):
    """Where a view is in its weight."""

    weight: Tensor
    span: Span


class Shards:
    """Weights are numbered in the optimizer's order. Construct it, and call ``follow_weights``, in ``managed()``."""

    def __init__(self, optimizer: Optimizer, processes: int, rank: int | None) -> None:
        """Without a rank, it takes the largest share."""
        self.weights: list[Tensor] = []
        self.groups: list[int] = []
        self.processes = processes
        for number, group in enumerate(optimizer.param_groups):
            trained = [weight for weight in group["params"] if weight.requires_grad]
            self.weights += trained
            self.groups += [number] * len(trained)
        if unusual := next((type(weight) for weight in self.weights if not is_plain(weight)), None):
            raise Unsupported(
                f"shard=true cannot divide a trained {unusual.__name__} that is not dense. Use shard=false."
            )
        is_elementwise = is_streamable(optimizer)
        sizes = [
            Weight(weight.numel(), weight.element_size(), family, is_elementwise and weight.is_contiguous())
            for weight, family in zip(self.weights, _families(self.weights), strict=True)
        ]
        self.spans = partition(sizes, processes)
        self.share_bytes = [0] * processes
        for size, spans in zip(sizes, self.spans, strict=True):
            for span in spans:
                self.share_bytes[span.owner] += (span.stop - span.start) * size.itemsize
        self.rank = self.share_bytes.index(max(self.share_bytes)) if rank is None else rank
        self.own: dict[int, Tensor] = {}  # what the optimizer has for each weight of which this process owns some
        self.starts: dict[int, int] = {}
        for index, (weight, spans) in enumerate(zip(self.weights, self.spans, strict=True)):
            for span in (span for span in spans if span.owner == self.rank):
                self.own[index] = weight if len(spans) == 1 else _view(Cut(weight, span))
                self.starts[index] = span.start
        keep_only(optimizer, {self.weights[index]: own for index, own in self.own.items()})

    def follow_weights(self) -> None:
        """A model may give a weight other memory, by assigning to its ``data``."""
        for own in self.own.values():
            if (cut := cut_of(own)) and storage_of(own) is not storage_of(cut.weight):
                own.data = _range_of(cut)


def cut_of(parameter: Tensor) -> Cut | None:
    """For one of an optimizer's parameters; None if it is a whole weight."""
    return vars(parameter).get("tightfit_cut")


def keep_only(optimizer: Optimizer, kept: Mapping[Tensor, Tensor]) -> None:
    """Replace each weight by what ``kept`` has for it, and drop the others. The groups stay, if empty."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if kept.get(weight) is not weight:
                optimizer.state.pop(weight, None)
        if "param_names" in group:
            group["param_names"] = [n for n, w in zip(group["param_names"], group["params"], strict=True) if w in kept]
        group["params"][:] = [kept[weight] for weight in group["params"] if weight in kept]


def _view(cut: Cut) -> Tensor:
    view = nn.Parameter(_range_of(cut))
    vars(view)["tightfit_cut"] = cut
    return view


def _range_of(cut: Cut) -> Tensor:
    with torch.no_grad():
        return cut.weight.detach().view(-1)[cut.span.start : cut.span.stop]


def _families(weights: Sequence[Tensor]) -> list[int]:
    """Weights that overlap in memory each add their update to it, so one process must make them all."""
    by_storage: dict[torch.UntypedStorage, list[tuple[int, int, int]]] = {}
    for index, weight in enumerate(weights):
        first = int(weight.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
        extent = first * weight.element_size(), (last + 1) * weight.element_size(), index
        by_storage.setdefault(storage_of(weight), []).append(extent)
    families = list(range(len(weights)))
    for extents in by_storage.values():
        reached = family = 0
        for start, stop, index in sorted(extents):
            family = families[index] = family if start < reached else index
            reached = max(reached, stop)
    return families
