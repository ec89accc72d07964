"""What moving bytes, doing arithmetic and running Python cost on one machine."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..residency.trace import Operator, piece_bytes
from ..spec.cards import Card


class HostCosts(NamedTuple):
    """Seconds of the host's own work. On a GPU it runs ahead of the kernels; on the CPU it takes turns with them."""

    operator: float = 12e-6  # PyTorch's own, to issue one; a view takes half
    watch: float = 15e-6  # what the runtime adds to each operator of a planned step
    record: float = 40e-6  # to keep an operator's recipe
    replay: float = 60e-6  # to run it again
    free: float = 15e-6  # to let a storage go
    transfer: float = 45e-6  # to start one copy, either way
    disk_transfer: float = 350e-6  # the same to the disk from the CPU, whose thread takes a core from the kernels
    piece: float = 150e-6  # to call the optimizer for one weight, or for one piece of it
    batched_update: float = 10e-6  # for each weight of a call that updates many


@dataclass(frozen=True)
class Costs:
    upload: float  # bytes per second, from RAM to the device; on the CPU, from the page cache
    download: float
    stream: float  # bytes per second added by updating a tensor in RAM instead of on the device
    memory: float  # bytes per second that a kernel reads and writes
    flops: float
    launch: float = 0.0  # seconds that timing a kernel on a GPU adds to it
    latency: float = 5e-6  # seconds per transfer, on the link
    host: HostCosts = field(default_factory=HostCosts)
    overlaps: bool = False  # whether kernels and transfers are queued, and run beside each other and the host
    spare_core: bool = False  # whether the operators leave a core free, for writing to the slow tier
    copies_replays: bool = False  # whether a replay's result is copied into place, and so is there twice
    host_bytes: float = math.inf  # what RAM can hold for the device; on the CPU, the page cache that is free
    disk: float = math.inf  # bytes per second, reads and writes together
    card: Card | None = None  # if set, a product's rate depends on its type, and ``flops`` is that of 16 bits

    def upload_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.upload

    def download_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.download

    def transfer_host_seconds(self, on_disk: bool) -> float:
        return self.host.disk_transfer if on_disk and not self.overlaps else self.host.transfer

    def slowed_by_disk(self, stored: float) -> "Costs":
        """The average rates of copies when so many bytes are off the device, and the disk has what RAM cannot hold."""
        share = 1 - self.host_bytes / max(stored, 1)
        rate = self.disk / (2 * share) if share > 0 else math.inf  # Each way gets half of the disk's time.
        return replace(self, upload=min(self.upload, rate), download=min(self.download, rate))

    def kernel_seconds(self, flops: float, nbytes: float) -> float:
        """A kernel takes the longer of its arithmetic and of its bytes read and written."""
        return max(flops / self.flops, nbytes / self.memory)

    def refill_seconds(self, nbytes: int) -> float:
        """To put a replay's result where the dropped tensor was."""
        return 2 * nbytes / self.memory if self.copies_replays else 0.0

    def issue_seconds(self, operator: Operator, is_watched: bool) -> float:
        """The host's time for an operator, outside its kernel."""
        if operator.host_seconds is not None:
            return operator.host_seconds
        return self.host.operator * (1 + (operator.views - operator.is_view) / 2) + self.host.watch * is_watched

    def piece_count(self, nbytes: int) -> int:
        return -(-nbytes // piece_bytes(nbytes, self.overlaps))


# For questions about memory alone.
FREE = Costs(math.inf, math.inf, math.inf, math.inf, math.inf)
