"""One forward and backward pass as numbers: its operators in order, and the storages that they touch."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

# Storages below this size never leave: a transfer moves whole pages.
SMALLEST_MOVED = 4096
# Optimizer state and summed gradients that are absent at their update stream through the device in pieces.
PIECE = 4 * 2**20
# Where copies overlap compute, one piece arrives and one leaves while a third is computed on.
WINDOW_PIECES = 3
GRADIENT_READY, UPDATE = "tightfit.deliver", "tightfit.update"


def piece_bytes(nbytes: int, overlaps: bool) -> int:
    """Over a fast link a piece must be large for the host to keep up, so it grows with its tensor."""
    return PIECE * min(max(nbytes // (16 * PIECE), 1), 8) if overlaps else PIECE


def window_bytes(nbytes: int, overlaps: bool) -> int:
    """The device memory that an absent tensor takes while it is updated in pieces."""
    return min(nbytes, piece_bytes(nbytes, overlaps) * (WINDOW_PIECES if overlaps else 1))


class Kind(Enum):
    WEIGHT = "weight"  # parameters and buffers
    STATE = "state"  # the optimizer's
    GRADIENT = "gradient"
    ACTIVATION = "activation"
    INPUT = "input"  # made outside the pass, by an owner who may read it at any time: it never leaves


@dataclass(slots=True)
class Storage:
    nbytes: int
    kind: Kind
    name: str = ""
    units: tuple[int, ...] = ()  # of a weight: the units that hold it
    owner: int | None = None  # of state or a gradient: its parameter
    pinned: bool = False

    @property
    def movable(self) -> bool:
        return self.nbytes >= SMALLEST_MOVED and not self.pinned and self.kind is not Kind.INPUT


class Packing(NamedTuple):
    """A random mask can be kept as a bit per element, and replayed from those."""

    nbytes: int
    seconds: float  # each way


@dataclass(slots=True)
class Operator:
    """Storages are named by their index in the trace."""

    name: str
    reads: tuple[int, ...] = ()  # all that must be resident, those written included
    writes: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    frees: tuple[int, ...] = ()  # whose last reference goes before the next operator
    streams: tuple[int, ...] = ()  # read and written a piece at a time, so they need not be resident
    needs: tuple[int, ...] | None = None  # what a replay reads; None if the operator cannot be replayed
    side_effects: tuple[int, ...] = ()  # writes that a replay leaves out
    packing: Packing | None = None
    seconds: float = 0.0  # of its kernel
    host_seconds: float | None = None  # if it is not an ordinary operator's
    views: int = 0  # that come just before it, and that the trace leaves out
    is_opaque: bool = False  # whether it might write what it reads, so that it waits for their downloads
    waits: bool = False  # whether the host reads its result, and so waits for the device
    workspace: int = 0
    workspace_bound: int = 0  # if that was measured: the room that was made for it before
    unit: int = 0
    backward: bool = False
    parameter: int | None = None  # of GRADIENT_READY and UPDATE

    @property
    def is_view(self) -> bool:
        return not (self.makes or self.writes)

    @property
    def takes_one_core(self) -> bool:
        """However many threads there are, as when a random mask is drawn."""
        return self.packing is not None


@dataclass(frozen=True)
class Parameter:
    storage: int
    nbytes: int
    states: tuple[int, ...]  # the bytes of each tensor that the optimizer keeps for it


@dataclass
class Trace:
    storages: list[Storage]
    operators: list[Operator]
    units: list[str] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    number: int = 0  # of the pass that it stands for, from the start of the run
    whole: "Trace | None" = None  # the same pass with no operator in tiles, if this one has any
    is_half: bool = False  # whether it computes in 16 bits
    reads_data: bool = False  # whether the operators that run may depend on the values in the tensors
    reads_activations: bool = False  # and not only on the input's, which transformers looks at to build a mask

    def bytes_of(self, operator: Operator) -> int:
        """Of the storages that it reads and makes."""
        return sum(self.storages[index].nbytes for index in (*operator.reads, *operator.makes))

    @cached_property
    def persistent(self) -> list[int]:
        """The storages that are there before the first operator."""
        made = {index for operator in self.operators for index in operator.makes}
        return [index for index in range(len(self.storages)) if index not in made]

    @cached_property
    def touches(self) -> list[list[int]]:
        """For each storage, the positions of the operators that need it resident."""
        touches: list[list[int]] = [[] for _ in self.storages]
        for position, operator in enumerate(self.operators):
            for index in (*operator.reads, *operator.makes):
                touches[index].append(position)
        return touches

    @cached_property
    def deaths(self) -> dict[int, int]:
        """For each storage that dies, the last position at which it is alive."""
        return {index: position for position, operator in enumerate(self.operators) for index in operator.frees}

    @cached_property
    def writers(self) -> list[list[int]]:
        """For each storage, the positions of the operators that make or change it."""
        writers: list[list[int]] = [[] for _ in self.storages]
        for position, operator in enumerate(self.operators):
            for index in (*operator.makes, *operator.writes):
                writers[index].append(position)
        return writers

    @cached_property
    def states(self) -> dict[int, list[int]]:
        """By parameter, the storages of its optimizer state."""
        states: dict[int, list[int]] = {}
        for index, storage in enumerate(self.storages):
            if storage.kind is Kind.STATE and storage.owner is not None:
                states.setdefault(storage.owner, []).append(index)
        return states

    @property
    def seconds(self) -> float:
        return sum(operator.seconds for operator in self.operators)

    @property
    def packings(self) -> tuple[bool, ...]:
        """The values of a plan's ``packs_masks`` that differ here."""
        return (False, True) if any(operator.packing for operator in self.operators) else (False,)

    def recipe(self, index: int, before: int) -> list[int] | None:
        """The operators that a replay of a storage's contents at a position runs, or None if it cannot be replayed."""
        positions = []
        for position in reversed([position for position in self.writers[index] if position < before]):
            needs = self.operators[position].needs
            if needs is None or index in self.operators[position].side_effects:
                return None
            positions.append(position)
            if index not in needs:
                return positions[::-1]
        return None
