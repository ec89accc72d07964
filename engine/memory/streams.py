"""What the tiers behind an accelerator ask of it."""

from typing import Literal, Protocol

from torch import Tensor

Stream = Literal["compute", "upload", "download"]


class Streams(Protocol):
    """Queues of work that run in order, each at its own pace: CUDA's streams."""

    def pinned(self, nbytes: int) -> Tensor | None:
        """Host memory that copies can use while the host goes on, or None if no more can be had."""

    def mark(self, stream: Stream) -> object:
        """An event that comes when the stream has done all that it has been given so far."""

    def wait(self, stream: Stream, event: object) -> None:
        """Hold the stream's later work until the event."""

    def wait_on_host(self, event: object) -> None:
        """Return once the event has come."""

    def copy(self, stream: Stream, target: Tensor, source: Tensor) -> None: ...

    def unpin(self) -> None:
        """Give the pinned memory that nothing refers to any more back to the system."""

    def bind_thread(self) -> None:
        """Prepare a new thread to queue copies."""
