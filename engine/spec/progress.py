"""Say what a job is busy with, so that it is never silent for long.

    with stage("tokenizing chats.jsonl", lambda: f"{tally.read:,} rows"):
        ...

A stage is named when it first begins, and again, with its detail and its age, whenever the job has been quiet for
a while. That is done by a thread, so the work need not report. Nothing is shown until ``announce_stages`` is called.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

_QUIET_SECONDS, _MOST_QUIET_SECONDS = 4.0, 30.0
_GRACE_SECONDS = 1.0  # for a loop that reports by itself when ``quiet_seconds`` are over
_TICK_SECONDS = 0.5
_ERASE_LINE = "\r\x1b[K"


@dataclass
class _Stage:
    title: str
    detail: Callable[[], str]
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return " | ".join(filter(None, [self.title, self.detail(), f"{time.monotonic() - self.began:.0f} s"]))


class _Announcer:
    """On a terminal, reminders replace one another. It takes no lock, which a fork could inherit while it is held."""

    def __init__(self, descriptor: int) -> None:
        self.process, self._descriptor = os.getpid(), descriptor
        self._redraws = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        self._began = self._heard = time.monotonic()
        self._is_drawn = False
        self._named: set[str] = set()

    def quiet_seconds(self) -> float:
        return min(max((time.monotonic() - self._began) / 60, _QUIET_SECONDS), _MOST_QUIET_SECONDS)

    def name(self, title: str) -> None:
        if title not in self._named:
            self._named.add(title)
            self.make_way()
            self._write(f"{_ERASE_LINE * self._redraws}{title}\n")

    def make_way(self) -> None:
        self._heard = time.monotonic()
        self.erase()

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write(_ERASE_LINE)

    def remind(self) -> None:
        while _announcer is self:
            time.sleep(_TICK_SECONDS)
            for current in _stages[-1:]:
                # A detail may look at files that come and go.
                with contextlib.suppress(OSError):
                    self._remind_of(current)

    def _remind_of(self, current: _Stage) -> None:
        now = time.monotonic()
        if now - self._heard < self.quiet_seconds() + _GRACE_SECONDS or now - current.began < _GRACE_SECONDS:
            return
        if self._redraws:
            self._is_drawn = True
            width = os.get_terminal_size(self._descriptor).columns or 80
            self._write(_ERASE_LINE + str(current)[: width - 1])
        else:
            self._heard = now
            self._write(f"{current}\n")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full log is no reason to lose the run
            os.write(self._descriptor, text.encode(errors="replace"))


_stages: list[_Stage] = []
_announcer: _Announcer | None = None


def announce_stages(descriptor: int = 1) -> None:
    """From now on, and in this process only: its forks are silent."""
    global _announcer
    _announcer = _Announcer(descriptor)
    threading.Thread(target=_announcer.remind, name="progress", daemon=True).start()


def announce_for_parent() -> None:
    """In a fork whose own output is discarded, and that its parent waits for in no stage."""
    if _announcer is not None:
        with contextlib.suppress(OSError):
            announce_stages(os.open(f"/proc/{os.getppid()}/fd/1", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY))


@contextlib.contextmanager
def stage(title: str, detail: Callable[[], str] = str, *, only_if_slow: bool = False) -> Iterator[None]:
    """``detail`` is called on another thread, so it must only read, and touch no tensor."""
    if not only_if_slow and (announcer := _own_announcer()):
        announcer.name(title)
    _stages.append(_Stage(title, detail))
    try:
        yield
    finally:
        _stages.pop()
        if announcer := _own_announcer():
            announcer.erase()


def make_way() -> None:
    """Call before printing anything else."""
    if announcer := _own_announcer():
        announcer.make_way()


def quiet_seconds() -> float:
    """How long the job may be silent. That grows with its age, to keep the log of a long one short."""
    return _announcer.quiet_seconds() if _announcer else _MOST_QUIET_SECONDS


def _own_announcer() -> _Announcer | None:
    return _announcer if _announcer and _announcer.process == os.getpid() else None
