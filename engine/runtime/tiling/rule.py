"""Which chains run in tiles (``Rule``), and how a first forward pass finds them (``ChainFinder``)."""

from dataclasses import dataclass
from enum import Enum, auto
from math import prod

from ...compat.dispatch import is_in_backward

# A smaller result is not worth tiling: Python and PyTorch alone take ten times as much.
SMALLEST = 32 * 2**20
# Each tile costs the host some twenty operators. Beside one copy of the whole, more of them would save little.
_SMALLEST_TILE, _FEWEST_TILES, _MOST_TILES = 8 * 2**20, 4, 32
# A softmax holds three tensors of its size, so one this much smaller than the largest fits where that one does.
_SMALLER = 3


class Start(Enum):
    """What kind of operator would start a chain."""

    PRODUCT = auto()
    SOFTMAX = auto()  # or its gradient
    OTHER = auto()


@dataclass
class Rule:
    """Chains are recognised by the width of their rows, such as a vocabulary's size, which any batch size keeps."""

    widths: frozenset[int]
    elements: int  # of the largest
    splits_products: bool = False
    tiles: int = 1  # at least
    room: float = float("inf")  # bytes for tensors, roughly

    def starts(self, shape: tuple[int, ...], kind: Start) -> bool:
        # Attention's scores are as wide as the batch is long, so a large softmax starts a chain at any width.
        return shape[-1] in self.widths or (kind is Start.SOFTMAX and prod(shape) * _SMALLER >= self.elements)

    def describe(self) -> str:
        widths = " or ".join(f"{width:,}" for width in sorted(self.widths))
        products = ", and so do the products around them, which agrees to rounding" * self.splits_products
        return f"Operators on rows of {widths} values run in {self.tiles} tiles{products}."


class ChainFinder:
    """Used in place of a rule in a first pass. It defers what follows any large matmul, in case a softmax comes."""

    def __init__(self, splits_products: bool, room: float) -> None:
        self.splits_products, self.room = splits_products, room
        self.has_deferred = False
        self.found: Rule | None = None
        self._product_width = 0  # of the last large one
        self._needed_whole: set[tuple[int, int]] = set()
        self._softmaxes: dict[frozenset[int], int] = {}

    def starts(self, shape: tuple[int, ...], kind: Start) -> bool:
        if is_in_backward():
            return self.found is not None and self.found.starts(shape, kind)
        if 4 * prod(shape) < SMALLEST:
            return False
        if kind is Start.PRODUCT:
            self._product_width = shape[-1]
        # A part of its columns may be cut off.
        is_from_product = self._product_width / 2 < shape[-1] <= self._product_width
        return kind is Start.SOFTMAX or (is_from_product and (prod(shape[:-1]), shape[-1]) not in self._needed_whole)

    def note_needed_whole(self, height: int, width: int) -> None:
        """A chain has ended before any softmax. The layers that follow will do the same."""
        self._needed_whole.add((height, width))

    def note_softmax(self, widths: frozenset[int], elements: int) -> None:
        """``widths`` are those of the chain that leads to it."""
        self._softmaxes[widths] = max(self._softmaxes.get(widths, 0), elements)
        largest = max(self._softmaxes.values())
        large = [widths for widths, size in self._softmaxes.items() if size * _SMALLER >= largest]
        self.found = Rule(frozenset().union(*large), largest, self.splits_products, room=self.room)


def tiles_for(elements: int, most_for_product: int | None) -> int:
    """How many tiles to use. If the matmul is tiled too, no full-size tensor remains, so more tiles save more."""
    most = _MOST_TILES if most_for_product is None else min(2 * _MOST_TILES, most_for_product)
    return max(min(4 * elements // _SMALLEST_TILE, most), _FEWEST_TILES)
