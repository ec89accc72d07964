"""Compute a deferred tensor in full, with as little extra memory as possible."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor

from .chains import Node, Rows, Source, evaluate, reads_only_from

Spans = list[tuple[int, int]]
Hold = Callable[[Iterable[Tensor]], None]


def spent_source(node: Node, spans: Spans, needed: Collection[Source], device: torch.device) -> Source | None:
    """A source that nothing will read again, and whose rows can each be replaced as soon as they are read."""
    for source in node.sources.difference(needed):
        is_free = source.elements.nbytes == node.nbytes and source.elements.device == device and not source.is_shared
        if is_free and all(reads_only_from(node, source, *span) for span in spans):
            return source
    return None


def fill(node: Node, spans: Spans, spent: Source | None, device: torch.device, hold: Hold) -> Tensor:
    """Compute the node in full, over the ``spent`` source if there is one, or else in new memory."""
    elements = spent.elements.view(node.dtype) if spent else _empty(node, device)
    hold([elements, *(source.elements for source in node.sources)])
    # copy_ casts too, but it refuses a source that overlaps its target.
    rows = node.operands[0] if node.is_copy and node.operands[0].base is not spent else Rows.all_of(node)
    for start, stop in spans:
        _rows_of(elements, node, start, stop).copy_(evaluate([(rows, start, stop)], device)[0])
    return elements


def take_apart(node: Node, spans: Spans, device: torch.device, hold: Hold) -> list[Tensor]:
    """Compute a tensor for each tile. Unlike a full-size one, they can be evicted while the sources are resident."""
    hold(source.elements for source in node.sources)
    return [evaluate([(Rows.all_of(node), *span)], device)[0] for span in spans]


def put_together(node: Node, spans: Spans, tiles: list[Tensor], device: torch.device, hold: Hold) -> Tensor:
    """Join the tiles into one tensor. Each is taken off the list, and so freed, once it is copied."""
    hold([elements := _empty(node, device)])
    for start, stop in spans:
        _rows_of(elements, node, start, stop).copy_(tiles.pop(0))
    return elements


def _empty(node: Node, device: torch.device) -> Tensor:
    return torch.empty(node.height * node.width, dtype=node.dtype, device=device)


def _rows_of(elements: Tensor, node: Node, start: int, stop: int) -> Tensor:
    return elements.as_strided((stop - start, node.width), (node.width, 1), start * node.width)
