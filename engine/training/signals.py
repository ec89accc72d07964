"""Answer a signal to stop at the next point where the run's state is whole."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from ..spec.errors import TightfitError

# Schedulers warn of a time limit with one of the user signals.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2) if hasattr(signal, "SIGUSR1") else ()
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *WARNINGS)
# One Ctrl-C arrives several times: from the terminal, and forwarded by each launcher in between.
ECHO_SECONDS = 2.0


class Interrupted(TightfitError):
    status = "interrupted"

    def __init__(self, message: str, number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


class StopNow(KeyboardInterrupt):
    """Raised from the handler. Not an Exception, so that no library on the stack swallows it."""

    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    """``received`` is the first signal's number, or 0. Unless ``deferred``, a signal raises StopNow at once."""

    def __init__(self) -> None:
        self.received = 0
        self.deferred = False
        self._time = 0.0
        self._pid = os.getpid()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if number in WARNINGS and os.getpid() != self._pid:
            return  # a forked child, such as a data loader, has to live until the checkpoint is saved
        if not self.received:
            self.received, self._time = number, time.monotonic()
            if not self.deferred:
                raise StopNow(number)
        elif number == signal.SIGINT and time.monotonic() - self._time > ECHO_SECONDS:
            self._time = time.monotonic()
            raise StopNow(number)
