"""TensorBoard's event files, in the run's folder."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .logger import Row


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._make_writer, self._folder, self._step = SummaryWriter, folder / "tensorboard", 0

    def start(self, name: str, config: dict[str, Any], run: str | None) -> str:
        # Every step is written anew, so readers are told to forget the events of an earlier attempt.
        self._writer = self._make_writer(str(self._folder), purge_step=0 if self._folder.exists() else None)
        # Indented, or it would be read as Markdown.
        self._writer.add_text("config", textwrap.indent(json.dumps(config, indent=2, ensure_ascii=False), "    "), 0)
        return name

    def log(self, rows: Sequence[Row]) -> None:
        for self._step, metrics in rows:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, self._step)
        self._writer.flush()

    def finish(self, status: str, summary: Mapping[str, float]) -> None:
        self.log([(self._step, {f"result/{name}": value for name, value in summary.items()})])
        self._writer.close()
