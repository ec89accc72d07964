"""What a job prints: a progress bar on a terminal, plain lines in a log, and nothing on all but the first process."""

import contextlib
import os
import sys
import time
from collections.abc import Mapping
from typing import Any, TextIO

from torch import nn

from ..models.nf4 import count_weights
from ..spec.budget import format_bytes
from ..spec.progress import make_way, quiet_seconds

LINES_PER_RUN = 10
SECONDS_BETWEEN_FRAMES = 0.1


class Console:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._shown_at = float("-inf")
        self._shown_tenth = -1
        # Made now, so that the plan counts what importing rich takes.
        self._bar = _progress_bar() if speaks and sys.stdout.isatty() and os.environ.get("TERM") != "dumb" else None

    def say(self, text: str) -> None:
        self._print(text, sys.stdout)

    def warn(self, text: str) -> None:
        self._print(f"warning: {text}", sys.stderr)

    def error(self, text: str) -> None:
        self._print(text, sys.stderr)

    def due(self, done: float) -> bool:
        """Whether to call ``progress`` now, with this share of the run done."""
        waited = time.monotonic() - self._shown_at
        if self._bar is not None:
            return waited >= SECONDS_BETWEEN_FRAMES
        return self._speaks and (int(done * LINES_PER_RUN) > self._shown_tenth or waited >= quiet_seconds())

    def progress(self, label: str, done: float, loss: float, samples_per_second: float, memory: int) -> None:
        self._shown_at, self._shown_tenth = time.monotonic(), int(done * LINES_PER_RUN)
        status = f"loss {loss:.4f} | {samples_per_second:.1f} samples/s | memory {format_bytes(memory)}"
        if self._bar is None:
            self.say(f"{label} | {status}")
            return
        make_way()
        with contextlib.suppress(OSError):
            self._bar.update(self._bar.task_ids[0], description=label, completed=done, status=status)
            self._bar.start()
            self._bar.refresh()

    def close(self) -> None:
        """Take the bar off the screen, until the next ``progress``."""
        if self._bar is not None and self._bar.live.is_started:
            with contextlib.suppress(OSError):
                self._bar.stop()

    def _print(self, text: str, stream: TextIO) -> None:
        if self._speaks:
            make_way()
            self.close()
            with contextlib.suppress(OSError):  # a closed pipe or a full log is no reason to lose the run
                stream.write(f"{text}\n")  # in one piece, or the other stream's next line could land inside it
                stream.flush()


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    """Those of a validation, by val_NAME."""
    return " | ".join(f"valid {name.removeprefix('val_')} {v:.4f}" for name, v in metrics.items() if v is not None)


def describe_weights(model: nn.Module) -> str:
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    total = count_weights(model)
    share = f", {trained / total:.1%} of its {total:,}" if trained < total else ""
    return f"The model has {trained:,} trainable weights{share}."


def _progress_bar() -> Any:
    import rich.console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(bar_width=None), "{task.fields[status]}", TimeRemainingColumn())
    # Rich's shared console remembers whether the output was a terminal when another library first used it.
    bar = Progress(*columns, console=rich.console.Console(), auto_refresh=False, transient=True)
    bar.add_task("", total=1.0, status="")
    return bar
