"""The four clocks of a step: the host, the kernels, and each way of the link to the slow tier."""

from collections.abc import Sequence

from ..residency.trace import piece_bytes
from .costs import Costs


class Clocks:
    """Each says when its work so far is done. Without overlap the host runs the kernels, so those two are one."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.host = self.compute = self.upload = self.download = 0.0
        self.stalled = 0.0  # how long kernels have waited for copies

    @property
    def now(self) -> float:
        """The earliest that a kernel issued now could start."""
        return max(self.host, self.compute)

    def run(self, host_seconds: float, kernel_seconds: float) -> None:
        self.host += host_seconds
        self.compute = max(self.host, self.compute) + kernel_seconds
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

    def start_download(self, nbytes: int) -> float:
        """Returns when it ends. It starts after the kernels that have been issued."""
        self.host += self._costs.host.transfer
        self.download = max(self.download, self.now) + self._costs.download_seconds(nbytes)
        return self.download

    def start_upload(self, nbytes: int, after: float) -> float:
        self.host += self._costs.host.transfer
        self.upload = max(self.upload, self.now, after) + self._costs.upload_seconds(nbytes)
        if not self._costs.overlaps:
            self.wait(self.upload)
        return self.upload

    def stream(self, read: Sequence[int], written: Sequence[int], after: float = 0.0) -> None:
        """Absent tensors of these sizes go through the device in pieces, and the kernels wait for the last."""
        costs, sizes = self._costs, (*read, *written)
        if not sizes:
            return
        started, host_seconds = self.now, stream_host_seconds(costs, read, written)
        self.host += host_seconds
        if not costs.overlaps:
            self.wait(self.now + sum(sizes) / costs.stream)
            return
        turn = sum(min(nbytes, piece_bytes(nbytes, True)) for nbytes in sizes)
        first = max(self.upload, started, after)
        self.upload = max(first + sum(sizes) / costs.upload, self.host)
        if written:
            leaving = max(self.download, first + turn / costs.upload) + sum(written) / costs.download
            self.download = max(leaving, self.upload + turn * len(written) / len(sizes) / costs.download)
        self.wait(max(self.upload, self.download) if written else self.upload)


def stream_host_seconds(costs: Costs, read: Sequence[int], written: Sequence[int]) -> float:
    each = costs.host.piece + costs.host.transfer * (len(read) + 2 * len(written))
    return each * costs.piece_count(max((*read, *written)))
