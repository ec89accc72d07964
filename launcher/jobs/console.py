"""Copy a job's output to the user's console and to the log in its folder.

Where the console is a terminal the job writes to a pseudo-terminal, so that it still draws its progress bar.
"""

import contextlib
import os
import re
import sys
import termios
import tty
from pathlib import Path
from typing import TextIO

from tightfit.engine.spec.environment import conceal

LOG = "launch.log"
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LINE = 2**16


def say(text: str, folder: Path | None = None, *, error: bool = False) -> None:
    """Print one of the launcher's own messages, and add it to the folder's log."""
    text = conceal(text)
    _show(sys.stderr if error else sys.stdout, f"{text}\n".encode(errors="replace"))
    if folder is not None:
        _log(folder, f"{text}\n".encode(errors="replace"))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


class Channel:
    """One of a job's two output streams. Give the job ``inlet``, and call ``copy`` when ``outlet`` is readable."""

    def __init__(self, console: TextIO | None, folder: Path | None) -> None:
        self._console, self._folder = console, folder
        self._unfinished = b""
        self._held: bytearray | None = None
        self.last_line = ""
        if console is not None and console.isatty():
            self.outlet, self.inlet = os.openpty()
            tty.setraw(self.inlet)
            termios.tcsetwinsize(self.inlet, termios.tcgetwinsize(console.fileno()))
        else:
            self.outlet, self.inlet = os.pipe()
        os.set_blocking(self.outlet, False)

    def copy(self) -> bool:
        """Copy what is waiting, and say whether there was anything."""
        try:
            data = os.read(self.outlet, 2**16)
        except OSError:
            return False
        if self._held is None:
            self._pass_on(data)
        else:
            self._held += data
        return bool(data)

    def hold(self) -> None:
        """Keep back what comes from now until ``close``, so that a line of it can be retracted."""
        self._held = bytearray()

    def retract(self, line: str) -> None:
        self._drain()
        if self._held is not None:
            self._held = self._held.replace(f"{line}\n".encode(errors="replace"), b"")

    def close(self) -> None:
        self._drain()
        self._pass_on(bytes(self._held or b""))
        self._record([self._unfinished] if self._unfinished else [])
        os.close(self.inlet)
        os.close(self.outlet)

    def _drain(self) -> None:
        while self.copy():
            pass

    def _pass_on(self, data: bytes) -> None:
        if self._console is not None:
            _show(self._console, _concealed(data))
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        self._record(lines)

    def _record(self, lines: list[bytes]) -> None:
        # A progress bar redraws its line after a carriage return; the log keeps what was drawn last.
        lines = [_concealed(_ESCAPES.sub(b"", line.rstrip(b"\r").rpartition(b"\r")[2])) for line in lines]
        self.last_line = next((line.decode(errors="replace") for line in lines[::-1] if line.strip()), self.last_line)
        if lines and self._folder is not None:
            _log(self._folder, b"\n".join(lines) + b"\n")


def _concealed(data: bytes) -> bytes:
    return os.fsencode(conceal(os.fsdecode(data)))


def _show(console: TextIO, data: bytes) -> None:
    try:
        console.flush()
        console.buffer.write(data)
        console.buffer.flush()
    except OSError:
        # A closed console, as in `launch | head`, is no reason to lose a run, or to fail on flushing at exit.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), console.fileno())


def _log(folder: Path, data: bytes) -> None:
    with contextlib.suppress(OSError), (folder / LOG).open("ab") as log:
        log.write(data)
