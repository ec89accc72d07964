"""Weights & Biases. Its own environment variables win over what is chosen here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .logger import Row


class WeightsAndBiases:
    def __init__(self, folder: Path) -> None:
        import wandb

        # A wandb/ folder of earlier runs in the working directory imports too, as an empty package.
        if not hasattr(wandb, "init"):
            raise ModuleNotFoundError(name="wandb")
        self._wandb, self._folder = wandb, folder

    def start(self, name: str, config: dict[str, Any], run: str | None) -> str:
        chosen: dict[str, Any] = _unless_set(name=name, dir=str(self._folder))
        if run:
            chosen |= {"id": run, "resume": "allow"}
        settings = self._wandb.Settings(**_unless_set(console="off"))
        self._run = self._wandb.init(config=config, allow_val_change=True, settings=settings, **chosen)
        # Its own step counter cannot go back, as it would have to for a validation that a resume makes up for.
        self._run.define_metric("*", step_metric="step")
        self._latest = dict(self._run.summary) if self._run.resumed else {}
        return self._run.id

    def log(self, rows: Sequence[Row]) -> None:
        for step, metrics in rows:
            last_step = self._latest.get("step", 0)
            new = {
                name: value for name, value in metrics.items() if step > last_step or self._latest.get(name) != value
            }
            if step >= last_step and new:
                self._run.log({"step": step, **new})
                self._latest = {"step": step, **metrics}

    def finish(self, status: str, summary: Mapping[str, float]) -> None:
        try:
            self._run.summary.update({f"result/{name}": v for name, v in {**summary, "status": status}.items()})
            self._run.finish(exit_code=0 if status == "ok" else 1)
        finally:
            self._wandb.teardown()  # or it does so at exit, with a traceback if its service has died


def _unless_set(**settings: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if f"WANDB_{key.upper()}" not in os.environ}
