"""What a logger has to do."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

Row = tuple[int, dict[str, float]]  # a step and its metrics


class Logger(Protocol):
    def __init__(self, folder: Path) -> None:
        """Load all that takes memory, and create no run yet."""

    def start(self, name: str, config: dict[str, Any], run: str | None) -> str:
        """Continue ``run``, or begin one. Returns its id."""

    def log(self, rows: Sequence[Row]) -> None:
        """The rows come in order from the first step on, also those that a continued run has already."""

    def finish(self, status: str, summary: Mapping[str, float]) -> None:
        """``status`` is that of result.json."""
