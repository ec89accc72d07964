"""What moving bytes and doing arithmetic cost on one machine."""

from dataclasses import dataclass

# An operator that does little arithmetic is charged as this many operations for each byte that it touches.
_FLOPS_PER_BYTE = 20


@dataclass(frozen=True)
class Costs:
    upload: float  # bytes per second, from the slow tier to the device
    download: float
    stream: float  # bytes per second added by updating a tensor on the slow tier instead of on the device
    update: float  # bytes per second of an optimizer's arithmetic
    flops: float
    latency: float = 3e-5  # seconds per transfer
    overhead: float = 2e-5  # seconds per operator, outside its kernel
    overlaps: bool = False  # whether transfers run beside compute
    spare_core: bool = False  # whether the operators leave a core free, for writing to the slow tier
    copies_replays: bool = False  # whether a replay's result is copied into place, and so is there twice

    def upload_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.upload

    def download_seconds(self, nbytes: int) -> float:
        return self.latency + nbytes / self.download

    def stream_seconds(self, nbytes: int) -> float:
        return 3 * self.latency + nbytes / self.stream  # It is asked for, brought and sent back.

    def operator_seconds(self, flops: float, nbytes: int) -> float:
        """For an operator that was not timed on this hardware."""
        return max(flops, _FLOPS_PER_BYTE * nbytes) / self.flops
