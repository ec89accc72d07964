"""Which chains run in tiles (``Rule``), how a first forward pass finds them (``ChainFinder``), and in how many.

A chain with a large softmax is always a candidate, since it often runs faster in tiles. Any other is one only if its
operators may not fit the budget whole.
"""

from dataclasses import dataclass, field, replace
from math import prod

from ...compat.dispatch import is_in_backward
from ...compat.row_operators import CAST
from .chains import Node
from .outline import Key, Kind, Outline

# A smaller result is not worth tiling: Python and PyTorch alone take ten times as much.
SMALLEST = 32 * 2**20
# Each tile costs the host a call of each operator. Beside one copy of the whole, more of them would save little.
_SMALLEST_TILE, _FEWEST_TILES, _MOST_TILES = 8 * 2**20, 4, 32
# A softmax holds three tensors of its size, so one this much smaller than the largest fits where that one does.
_SMALLER = 3
# A batch this many times smaller than the traced one still tiles the same operators, and so can follow its plan.
_SMALLEST_BATCH = 16
# What may come between a convolution and the softmax over its channels.
_ON_LOGITS = (CAST, "to", "div", "mul")


@dataclass
class Rule:
    """Chains are recognised by the width of their rows, such as a vocabulary's size, which any batch size keeps."""

    widths: frozenset[int]  # of the chains with a softmax
    elements: int  # of the largest softmax
    splits_products: bool = False
    tiles: int = 1  # at least
    room: float = float("inf")  # bytes for tensors, roughly
    channels: frozenset[int] = frozenset()  # like ``widths``, where the softmax is over another dimension than the last
    large: dict[Key, int] = field(default_factory=dict)  # the others' outlines: by its key, what each needs

    def dim_of(self, outline: Outline) -> int:
        shape = outline.shape
        return outline.dim or (1 - len(shape) if shape[1] in self.channels else -1)

    def starts(self, outline: Outline, base: str) -> bool:
        is_known = outline.key in self.large and outline.need * _SMALLEST_BATCH >= self.large[outline.key]
        if is_known or self.is_too_large(outline):
            return True
        if is_in_backward() and outline.kind in (Kind.PRODUCT, Kind.CONVOLUTION):
            return False
        dim, shape = self.dim_of(outline), outline.shape
        if shape[dim] in (self.widths if dim == -1 else self.channels):
            return True
        # Attention's scores are as wide as the batch is long, so a large softmax starts a chain at any width.
        return outline.kind is Kind.SOFTMAX and prod(shape) * _SMALLER >= self.elements

    def is_too_large(self, outline: Outline) -> bool:
        # In backward, most large casts are of a weight's gradient, which is needed whole at once.
        return outline.need > max(self.room, 4 * SMALLEST) and not (outline.kind is Kind.OTHER and is_in_backward())

    def note_start(self, outline: Outline) -> None:
        """In a traced pass, whose plan the later ones will follow."""
        if outline.key and self.is_too_large(outline):
            self.large[outline.key] = max(self.large.get(outline.key, 0), outline.need)

    def describe(self) -> str:
        others = (width for kind, width in self.large if kind is not Kind.CONVOLUTION)
        widths = sorted({*self.widths, *self.channels, *others})
        parts = [f"operators on rows of {' or '.join(f'{width:,}' for width in widths)} values"] * bool(widths)
        parts += ["the largest convolutions"] * any(kind is Kind.CONVOLUTION for kind, _ in self.large)
        products = ", matrix products included, which agrees to rounding" * self.splits_products
        return f"{' and '.join(parts).capitalize()} run in tiles{products}."


class ChainFinder:
    """Used in place of a rule in a first pass. It defers what follows any large product, in case a softmax comes."""

    def __init__(self, splits_products: bool, room: float, share: float | None = None) -> None:
        self.splits_products, self.tiles, self.has_deferred = splits_products, 1, False
        self._most_room, self.share = room, share
        self._rule = Rule(frozenset(), _SMALLER * SMALLEST // 4, splits_products, room=0 if share else room)
        self._product_width = self._channels = 0  # of the last large product and convolution
        self._needed_whole: set[tuple[int, int]] = set()
        self._softmaxes: dict[tuple[frozenset[int], frozenset[int]], int] = {}

    @property
    def room(self) -> float:
        return self._rule.room

    @property
    def found(self) -> Rule | None:
        large = {key: need for key, need in self._rule.large.items() if need > self.room}
        return replace(self._rule, large=large) if large or self._softmaxes else None

    def dim_of(self, outline: Outline) -> int:
        is_logits = len(outline.shape) > 2 and outline.shape[1] == self._channels and not is_in_backward()
        return outline.dim or (1 - len(outline.shape) if is_logits else self._rule.dim_of(outline))

    def starts(self, outline: Outline, base: str) -> bool:
        if is_in_backward():
            return self._rule.starts(outline, base)
        shape, kind = outline.shape, outline.kind
        if 4 * prod(shape) < SMALLEST:
            return self.is_too_large(outline)
        if kind is Kind.PRODUCT:
            self._product_width, self._channels = shape[-1], 0
        elif kind is Kind.CONVOLUTION:
            self._channels = shape[1]
            return self.is_too_large(outline)
        width = shape[dim := self.dim_of(outline)]
        # A part of a product's columns may be cut off.
        follows = self._product_width / 2 < width <= self._product_width
        follows |= dim != -1 and width == self._channels and base in _ON_LOGITS
        is_new = (prod(shape) // width, width) not in self._needed_whole
        return kind is Kind.SOFTMAX or (follows and is_new) or self.is_too_large(outline)

    def is_too_large(self, outline: Outline) -> bool:
        return self._rule.is_too_large(outline)

    def note_start(self, outline: Outline) -> None:
        self._rule.note_start(outline)

    def note_peak(self, nbytes: int) -> int:
        """Plain training has this many bytes of tensors, of which the budget is a share. Returns them."""
        self._rule.room = min(self._most_room, max(self.room, (self.share or 1) * nbytes))
        return nbytes

    def note_needed_whole(self, node: Node) -> None:
        """A chain has ended before any softmax. The layers that follow will do the same."""
        self._needed_whole.add((node.height, node.width))

    def note_softmax(self, width: int, is_over_channels: bool, chain: list[Node], elements: int) -> None:
        """The chain that leads to it has other widths where the logits are cut to a vocabulary."""
        widths = {node.width for node in chain if node.inner == 1 and width <= node.width < 2 * width}
        key = frozenset(widths if is_over_channels else {width, *widths}), frozenset([width] * is_over_channels)
        self._softmaxes[key] = max(self._softmaxes.get(key, 0), elements)
        rule = self._rule
        rule.elements = max(self._softmaxes.values())
        large = [key for key, size in self._softmaxes.items() if size * _SMALLER >= rule.elements]
        rule.widths, rule.channels = (frozenset().union(*each) for each in zip(*large, strict=True))


def tiles_for(nodes: list[Node], least: int) -> int:
    """If a product is tiled too, no full-size tensor remains, so more tiles save more."""
    read = [rows.height * rows.width for node in nodes for rows in node.operands]
    elements = max([*read, *(node.height * node.width for node in nodes)])
    limits = [node.height // node.least_rows for node in nodes if node.least_rows]
    most = max(min(2 * _MOST_TILES, *limits), 2) if limits else _MOST_TILES
    return max(min(max(-(-4 * elements // _SMALLEST_TILE), _FEWEST_TILES), most), least)
