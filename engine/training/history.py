"""metrics.jsonl: a line per step, flushed at once, or as soon as the validation that follows the step has ended."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ..saving.staging import writing
from ..spec.errors import TightfitError

FILE = "metrics.jsonl"


class History:
    """With no folder, as on all but the first process, it records nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.path = None if folder is None else folder / FILE
        self._file: BinaryIO | None = None
        self._line: dict[str, Any] = {}

    def start(self, earlier: Path | None, step: int, loss: float | None) -> None:
        """Begin with the lines up to ``step`` of the run that this one continues, which may be this very file."""
        if self.path is None:
            return
        partial = self.path.with_name(f".{FILE}.partial")
        with writing(self.path):
            with partial.open("wb") as file:
                if earlier is not None and earlier.is_file():
                    self._copy(earlier, file, step)
            partial.replace(self.path)
            self._file = self.path.open("ab", buffering=0)
        if step and not self._line:  # The run was killed while the line waited for its validation.
            self.add(step, {"loss": loss})

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        """To the step's line, until ``flush``. What does not apply is left out, and what is not finite is null."""
        if self._line.get("step") != step:
            self.flush()
        own = {name: value if math.isfinite(value) else None for name, value in metrics.items() if value is not None}
        self._line |= {"step": step, **own}

    def flush(self) -> None:
        row, self._line = self._line, {}
        if self.path is None or self._file is None or not row:
            return
        line = json.dumps(row).encode() + b"\n"
        with writing(self.path):
            end = self._file.tell()
            try:
                while line:
                    line = line[self._file.write(line) :]
            except OSError:
                self._file.truncate(end)  # leave no half line for readers to trip over
                raise

    def close(self) -> None:
        with contextlib.suppress(OSError, TightfitError):  # The run is ending, for a cause of its own.
            self.flush()
        if self._file is not None:
            self._file.close()

    def _copy(self, earlier: Path, file: BinaryIO, step: int) -> None:
        """The line of ``step`` itself stays open, since its validation may be still to come."""
        with earlier.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a killed run may end in half a line
                    row = json.loads(line)
                    if row["step"] == step:
                        self._line = row
                    elif row["step"] < step:
                        file.write(line.rstrip() + b"\n")
