"""Compute deferred tensors in full, in as few sweeps and with as little extra memory as possible."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ...compat.dispatch import is_in_backward, without_modes
from ...compat.dispatch_hooks import DispatchHook
from .chains import Grid, Node, Rows
from .deferred import Contents, Source
from .rule import ChainFinder, Rule, tiles_for
from .sweep import Sweep

# Room for the logits, their gradient, and whatever else their operators need.
_COPIES_WITH_EASE = 3
_PARTS = 32
_NUMBER = attrgetter("number")


class Filler:
    def __init__(self, hook: DispatchHook, device: torch.device) -> None:
        self._hook, self._device = hook, device
        self.pending: WeakSet[Contents] = WeakSet()

    def fill(self, wanted: list[Contents], rule: Rule | ChainFinder | None, may_overwrite: bool) -> list[Contents]:
        """Returns all that it has filled: the exits of the same chain come with them."""
        group = self._with_exits(wanted)
        sources = set().union(*(contents.sources for contents in group))
        tiles = partial(tiles_for, least=rule.tiles if rule else 1)
        sweep = Sweep([contents.node for contents in group if contents.node], tiles)
        node, spent = sweep.results[0], self._spent(sweep, group[0]) if may_overwrite else None
        # Logits that the script keeps cannot be written over, but they can leave before their gradient is whole.
        is_beside = may_overwrite and len(group) == 1 and node.has_softmax and not (spent or node.is_exit)
        is_beside &= is_in_backward() and 2 * sum(source.elements.nbytes for source in sources) >= node.like.nbytes
        if is_beside and rule and _COPIES_WITH_EASE * node.like.nbytes > rule.room:
            results = [self._in_parts(node, sources)]
        else:
            results = self._run(sweep, sources, spent)
        for contents, elements in zip(group, results, strict=True):
            contents.node, contents.sources, contents.elements = None, set(), elements
            self.pending.discard(contents)
        return group

    def _with_exits(self, wanted: list[Contents]) -> list[Contents]:
        group, graphs = list(wanted), {each: each.node.graph() for each in wanted if each.node}
        # In the order of their making, which unlike that of a set is the same in every pass.
        exits = sorted((c for c in self.pending if c.node and c.node.is_exit and c not in graphs), key=_NUMBER)
        graphs |= {each: each.node.graph() for each in exits if each.node}
        for contents in group:
            nodes = set(graphs[contents])
            group += [each for each in exits if each not in group and not nodes.isdisjoint(graphs[each])]
        return group

    def _spent(self, sweep: Sweep, contents: Contents) -> Source | None:
        """A source that nothing will read again, and whose rows can each be replaced as soon as they are read."""
        alike = [s for s in contents.sources if s.elements.nbytes == contents.nbytes and s.elements.is_floating_point()]
        free = {s.input: s for s in alike if s.elements.device == self._device and not s.is_shared}
        for source in (free[each] for each in sweep.inputs if each in free):
            is_needed = any(source in other.sources for other in self.pending if other is not contents)
            if not is_needed and sweep.may_overwrite(source.input):
                return source
        return None

    def _in_parts(self, node: Node, sources: set[Source]) -> Tensor:
        """Unlike one tensor of the full size, its parts can be evicted while the sources are resident."""
        spans, parts = node.grid.cut(node.height, _PARTS), []
        for start, stop in spans:
            with without_modes():
                like = node.like.new_empty(count := stop - start, node.width)
            part = Node(like, count, Grid(count, count), [Rows.of_node(node, start)], lambda _, tile: tile)
            parts += self._run(Sweep([part], lambda _: 1), sources, None)
        elements = torch.empty(node.like.numel(), dtype=node.dtype, device=self._device)
        for start, stop in spans:
            node.write(elements, start, stop, parts.pop(0))
        return elements

    def _run(self, sweep: Sweep, sources: set[Source], spent: Source | None) -> list[Tensor]:
        memory = {source.input: source.elements for source in sources}
        dispatch = self._hook.dispatch if self._hook.is_on() else _directly
        return sweep.call(dispatch, memory, self._device, spent.input if spent else None)


def _directly(operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)
