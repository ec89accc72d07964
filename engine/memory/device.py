"""The one interface behind which everything device-specific sits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..spec.options import MemoryOptions
from .tier import Slot, Tier


class Movable(NamedTuple):
    """A storage on the device whose address may change, and its place on the slow tier if it has one."""

    storage: torch.UntypedStorage
    slot: Slot | None


class Device(ABC):
    """Sizes are the whole process's on this device, as an outsider sees them."""

    torch_device: torch.device
    name: str
    # Whether work is queued and runs later, so that timing an operator stalls it.
    asynchronous = False
    # Whether copies to and from the slow tier run beside compute.
    overlaps = False
    # Whether it is a GPU that takes its memory from the RAM.
    shares_ram = False
    # Whether ``follow_stream`` has met more than one.
    has_several_streams = False

    @abstractmethod
    def used_bytes(self) -> int: ...

    @abstractmethod
    def peak_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def trim(self, thorough: bool = False) -> None:
        """Give back what the allocator keeps for reuse; if thorough, whatever else can go too."""

    @abstractmethod
    def confine(self, comfort: float, ceiling: float) -> None:
        """Give kept memory back on passing ``comfort``, and report a shortfall on passing ``ceiling``."""

    def after_fork(self) -> None:  # noqa: B027
        """In a forked process that goes on using the device, and has none of its threads."""

    def follow_stream(self) -> None:  # noqa: B027
        """Order the work that is queued from now on after all that was so far, if the caller has changed its stream."""

    def reduce_fragmentation(self) -> None:  # noqa: B027
        """From now on, at a small cost in time, where the allocator can."""

    def allow_compaction(self, movable: Callable[[], Iterable[Movable]]) -> None:  # noqa: B027
        """``shortfall`` may move the storages that this lists, to join the free memory between them."""

    @abstractmethod
    def shortfall(self, nbytes: int, tensor_bytes: int) -> int:
        """How far ``nbytes`` more would pass the ceiling. Called before every allocation, so it must be cheap."""

    @abstractmethod
    def open_tier(self, options: MemoryOptions) -> Tier: ...

    @abstractmethod
    def generator(self) -> torch.Generator:
        """The one that random operators draw from by default."""

    @abstractmethod
    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        """A call's result, and the seconds that the device spent on it."""

    def probed(self, call: Callable[[], Any]) -> tuple[Any, int | None]:
        """A call's result, and the bytes that it took and freed again, if this device can tell."""
        return call(), None

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Finish what is queued, and give the allocator its own settings back."""
