"""Which chains run in pieces, and the survey of a pass that finds them."""

from dataclasses import dataclass
from math import prod

from ...compat.dispatch import is_in_backward

# A smaller result is no model's floor: Python and PyTorch take ten times as much.
SMALLEST = 32 * 2**20
# Each piece costs the host some twenty operators. Beside one copy of the whole, more of them would save little.
_SMALLEST_PIECE, _MOST_PIECES = 8 * 2**20, 32
# A softmax holds three tensors of its size, so one this much smaller than the largest fits where that one does.
_SMALLER = 3


@dataclass
class Rule:
    """A chain is known by the width of its rows, which a batch of another size has too."""

    widths: frozenset[int]
    elements: int  # of the largest
    splits_products: bool = False
    pieces: int = 1  # at least

    def starts(self, shape: tuple[int, ...], is_softmax: bool) -> bool:
        # The width of attention's scores is the batch's own.
        return shape[-1] in self.widths or (is_softmax and prod(shape) * _SMALLER >= self.elements)

    def describe(self) -> str:
        widths = " or ".join(f"{width:,}" for width in sorted(self.widths))
        products = ", and so do the products around them, which agrees to rounding" * self.splits_products
        return f"Operators on rows of {widths} values run in {self.pieces} pieces{products}."


class Survey:
    """Takes a rule's place for one pass: any large result starts a chain, since a softmax may follow."""

    def __init__(self, splits_products: bool) -> None:
        self.splits_products = splits_products
        self.has_deferred = False
        self._barren: set[tuple[int, int]] = set()
        self._softmaxes: dict[frozenset[int], int] = {}

    def starts(self, shape: tuple[int, ...], is_softmax: bool) -> bool:
        if 4 * prod(shape) < SMALLEST or is_in_backward():
            return False
        return is_softmax or (prod(shape[:-1]), shape[-1]) not in self._barren

    def note_barren(self, height: int, width: int) -> None:
        """A chain was needed whole before any softmax. The layers that follow will do the same."""
        self._barren.add((height, width))

    def note_softmax(self, widths: frozenset[int], elements: int) -> None:
        """``widths`` are those of the chain that leads to it."""
        self._softmaxes[widths] = max(self._softmaxes.get(widths, 0), elements)

    def rule(self) -> Rule | None:
        if not self._softmaxes:
            return None
        elements = max(self._softmaxes.values())
        large = [widths for widths, size in self._softmaxes.items() if size * _SMALLER >= elements]
        return Rule(frozenset().union(*large), elements, self.splits_products)


def pieces_for(elements: int, most_for_product: int | None) -> int:
    """Where a product is split too, the pieces are all that exists, so there may be more."""
    most = _MOST_PIECES if most_for_product is None else min(2 * _MOST_PIECES, most_for_product)
    return max(min(4 * elements // _SMALLEST_PIECE, most), SMALLEST // _SMALLEST_PIECE)
