"""Which process owns which elements of each weight. It follows from the sizes alone, so all agree without a word."""

from collections.abc import Sequence
from typing import NamedTuple

from ..reducing.schedule import Span

# Cuts fall on multiples of this. A vectorized kernel then treats each element as it would in the whole weight.
_BLOCK = 4096
# A weight is cut only if each process gets this many blocks.
_FEWEST_BLOCKS = 4


class Weight(NamedTuple):
    elements: int
    itemsize: int
    family: int  # weights that overlap in memory have one family, and so one owner
    may_be_cut: bool


def partition(weights: Sequence[Weight], processes: int) -> list[list[Span]]:
    """Each weight's spans. A large one is cut evenly; the others go whole, largest first, to whoever has least."""
    spans: list[list[Span]] = [[] for _ in weights]
    families: dict[int, list[int]] = {}
    for index, weight in enumerate(weights):
        families.setdefault(weight.family, []).append(index)
    loads = [0] * processes
    whole: list[tuple[int, list[int]]] = []
    for members in families.values():
        weight = weights[members[0]]
        blocks = weight.elements // _BLOCK
        if len(members) > 1 or not weight.may_be_cut or blocks < _FEWEST_BLOCKS * processes:
            whole.append((sum(weights[index].elements * weights[index].itemsize for index in members), members))
            continue
        edges = [blocks * rank // processes * _BLOCK for rank in range(processes)] + [weight.elements]
        for rank in range(processes):
            spans[members[0]].append(Span(rank, edges[rank], edges[rank + 1]))
            loads[rank] += (edges[rank + 1] - edges[rank]) * weight.itemsize
    for nbytes, members in sorted(whole, key=lambda family: -family[0]):
        owner = loads.index(min(loads))
        loads[owner] += nbytes
        for index in members:
            spans[index].append(Span(owner, 0, weights[index].elements))
    return spans
