"""Turn a signal into a request to stop, which the supervisor passes on to the job."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

from tightfit.engine.training.signals import ECHO_SECONDS, STOP_SIGNALS


@dataclass
class Stop:
    bell: tuple[int, int]  # a pipe that gets each signal's number, which ends a wait
    signal: int | None = None  # the one to pass on, once asked
    received: list[int] = field(default_factory=list)  # each signal that came, once
    at_once: bool = False  # a second Ctrl-C: do not wait for the checkpoint
    _asked_at: float = 0.0

    def ask(self, number: int, frame: FrameType | None = None) -> None:
        if number not in self.received:
            self.received.append(number)
        if self.signal is None:
            self.signal = number if number in STOP_SIGNALS else signal.SIGTERM
            self._asked_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > ECHO_SECONDS:
            self.at_once = True
        with contextlib.suppress(BlockingIOError):
            os.write(self.bell[1], bytes([number]))


@contextlib.contextmanager
def catching_signals() -> Iterator[Stop]:
    stop = Stop(os.pipe())
    os.set_blocking(stop.bell[1], False)
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop.ask) for number in numbers if in_main_thread}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for end in stop.bell:
            os.close(end)
