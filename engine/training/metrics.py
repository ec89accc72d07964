"""metrics.jsonl, a line per step and flushed at once, and the same figures for TensorBoard."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ..saving.staging import writing
from ..spec.errors import ConfigError

FILE = "metrics.jsonl"


class Metrics:
    """With no folder, as on all but the first process, it records nothing."""

    def __init__(self, folder: Path | None, tensorboard: bool) -> None:
        self._path = None if folder is None else folder / FILE
        self._file: BinaryIO | None = None
        self._board = _summary_writer(folder / "tensorboard") if tensorboard and folder is not None else None

    def start(self, history: Path | None, step: int) -> None:
        """Begin with the lines up to ``step`` of the run that this one continues, which may be this very file."""
        if self._path is None:
            return
        partial = self._path.with_name(f".{FILE}.partial")
        with writing(self._path):
            with partial.open("wb") as file:
                if history is not None and history.is_file():
                    _copy_history(history, file, step)
            partial.replace(self._path)
            self._file = self._path.open("ab", buffering=0)

    def record(self, step: int, figures: Mapping[str, Any]) -> None:
        """A figure that does not apply is left out, and one that is not finite is null."""
        if self._path is None or self._file is None:
            return
        row = {name: value if math.isfinite(value) else None for name, value in figures.items() if value is not None}
        line = json.dumps({"step": step, **row}).encode() + b"\n"
        with writing(self._path):
            end = self._file.tell()
            try:
                while line:
                    line = line[self._file.write(line) :]
            except OSError:
                self._file.truncate(end)  # leave no half line for readers to trip over
                raise
        self.plot(step, row)

    def plot(self, step: int, figures: Mapping[str, float | None]) -> None:
        for name, value in figures.items():
            if self._board is not None and value is not None:
                self._board.add_scalar(name, value, step)

    def close(self) -> None:
        for sink in (self._file, self._board):
            if sink is not None:
                with contextlib.suppress(OSError):
                    sink.close()


def _copy_history(history: Path, file: BinaryIO, step: int) -> None:
    with history.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a killed run may end in half a line
                if json.loads(line)["step"] <= step:
                    file.write(line.rstrip() + b"\n")


def _summary_writer(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ConfigError(
            "tensorboard=true needs the tensorboard package. Install it: pip install tensorboard."
        ) from error
    return SummaryWriter(str(folder), flush_secs=10)
