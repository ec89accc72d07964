"""The five clocks of a step: the host, the kernels, each way of the link between the device and RAM, and the disk."""

from collections.abc import Sequence

from ..residency.trace import piece_bytes
from .costs import Costs

# Of a request. Several are in flight at once, so it delays each and takes none of the disk's time.
_DISK_LATENCY = 2e-4


class Clocks:
    """Each says when its work so far is done. Without overlap the host runs the kernels, so those two are one."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.host = self.compute = self.upload = self.download = self.disk = 0.0
        self.stalled = 0.0  # how long kernels have waited for copies

    @property
    def now(self) -> float:
        """The earliest that a kernel issued now could start."""
        return self.host if self.host > self.compute else self.compute

    def run(self, host_seconds: float, kernel_seconds: float) -> None:
        self.host += host_seconds
        self.compute = (self.host if self.host > self.compute else self.compute) + kernel_seconds
        if not self._costs.overlaps:
            self.host = self.compute

    def synchronize(self) -> None:
        """The host waits for the kernels, as it does to read a result."""
        self.host = self.now

    def wait(self, until: float) -> None:
        """Hold the kernels that follow."""
        if until > self.now:
            self.stalled += until - self.now
            self.run(0.0, until - self.now)

    def start_download(self, nbytes: int, on_disk: bool) -> float:
        """Returns when it ends. It starts after the kernels that have been issued."""
        self.host += self._costs.transfer_host_seconds(on_disk)
        self.download = max(self.download, self.now) + self._costs.download_seconds(nbytes)
        if on_disk and not self._costs.overlaps:
            self.wait(self.download)
        return max(self.download, self._use_disk(nbytes * on_disk))

    def start_upload(self, nbytes: int, after: float, on_disk: bool) -> float:
        """``after`` is when its download ends. The disk's own queue already keeps the two in order."""
        self.host += self._costs.transfer_host_seconds(on_disk)
        self.upload = max(self.upload, self.now, after * (not on_disk)) + self._costs.upload_seconds(nbytes)
        if not self._costs.overlaps:
            self.wait(self.upload)
        return max(self.upload, self._use_disk(nbytes * on_disk))

    def stream(self, read: Sequence[int], written: Sequence[int], disk_bytes: int, after: float = 0.0) -> None:
        """Absent tensors of these sizes go through the device in pieces, and the kernels wait for the last.

        ``disk_bytes`` is what the disk reads and writes for that.
        """
        costs, sizes = self._costs, (*read, *written)
        if not sizes:
            return
        started, on_disk_until = self.now, self._use_disk(disk_bytes)
        self.wait(on_disk_until * (not costs.overlaps))
        self.host += stream_host_seconds(costs, read, written)
        if not costs.overlaps:
            self.wait(self.now + sum(sizes) / costs.stream)
            return
        turn = sum(min(nbytes, piece_bytes(nbytes, True)) for nbytes in sizes)
        first = max(self.upload, started, after)
        self.upload = max(first + sum(sizes) / costs.upload, self.host)
        if written:
            leaving = max(self.download, first + turn / costs.upload) + sum(written) / costs.download
            self.download = max(leaving, self.upload + turn * len(written) / len(sizes) / costs.download)
        self.wait(max(self.upload, self.download * bool(written), on_disk_until))

    def _use_disk(self, nbytes: int) -> float:
        """Reads and writes share one queue, which runs beside the kernels on the CPU too."""
        if not nbytes:
            return 0.0
        self.disk = max(self.disk, self.now) + nbytes / self._costs.disk
        return self.disk + _DISK_LATENCY


def stream_host_seconds(costs: Costs, read: Sequence[int], written: Sequence[int]) -> float:
    each = costs.host.piece + costs.host.transfer * (len(read) + 2 * len(written))
    return each * costs.piece_count(max((*read, *written)))
