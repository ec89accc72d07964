"""What the region solver takes and what it returns: plain numbers, and the plan's printout.

A step runs each region's forward in order, then each region's backward in reverse. A kept region stays on the device
for the whole run. An offloaded one is there only around its forward and its backward, and its gradients are downloaded
once they are complete. A weight that several regions share leaves only if all of them are offloaded.
"""

from collections.abc import Hashable
from dataclasses import dataclass

HEADING = "****************** execution plan *******************"


@dataclass(frozen=True)
class Weight:
    """One storage. Regions share it by listing the same ``id``."""

    id: Hashable
    bytes: int
    gradient_bytes: int = 0  # 0 if frozen
    state_bytes: int = 0  # optimizer state: on the device while the weight is kept, never while it is offloaded
    offload_seconds: float = 0.0  # what offloading adds to a step besides its own transfers: streaming that state


@dataclass(frozen=True)
class Region:
    """The two byte counts are peaks of all that no ``Weight`` covers.

    A weight's gradient counts once, so a partial gradient about to be added to it belongs in ``backward_bytes``.
    """

    weights: tuple[Weight, ...]
    forward_seconds: float
    backward_seconds: float
    forward_bytes: int
    backward_bytes: int


@dataclass(frozen=True)
class RegionProblem:
    """A kept weight's gradient lives from its backward to the end of the step."""

    regions: tuple[Region, ...]
    upload_bytes_per_second: float
    download_bytes_per_second: float


@dataclass(frozen=True)
class RegionChoice:
    """A prefetch names the region whose upload starts with this region's forward, or with its backward."""

    need_offload: bool = False
    forward_prefetch: int | None = None
    backward_prefetch: int | None = None


@dataclass(frozen=True)
class RegionPlan:
    choices: tuple[RegionChoice, ...]  # by region
    offloaded_weights: frozenset[Hashable]  # ids
    memory: tuple[int, ...]  # bytes during each forward, then during each backward, in the order they run
    step_seconds: float
    compute_seconds: float  # the step with nothing offloaded
    transfer_seconds: float  # what offloading would add to it if nothing overlapped

    @property
    def peak_bytes(self) -> int:
        return max(self.memory, default=0)

    def lines(self, model: str) -> list[str]:
        """The heading, the regions in forward order, then in backward order."""
        rows = list(enumerate(self.choices))
        forward = [("forward", index, choice, choice.forward_prefetch) for index, choice in rows]
        backward = [("backward", index, choice, choice.backward_prefetch) for index, choice in reversed(rows)]
        return [HEADING] + [
            f"| {model} {direction} | region id: {index} | need_offload: {choice.need_offload} | to_prefetch: {target}"
            for direction, index, choice, target in forward + backward
        ]
