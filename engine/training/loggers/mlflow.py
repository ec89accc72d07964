"""MLflow, through its client: the module's own functions tie a run to one thread, and end it at exit as finished."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .logger import Row

_LAST_STEPS = "tightfit.last_steps"  # a tag: up to which step the run has training's and validation's metrics
_STATUSES = {"ok": "FINISHED", "interrupted": "KILLED"}
_DEFAULT_EXPERIMENT = "0"


class MLflow:
    def __init__(self, folder: Path) -> None:
        import mlflow

        self._entities, self._refusal = mlflow.entities, mlflow.MlflowException
        self._client, self._step = mlflow.MlflowClient(), 0

    def start(self, name: str, config: dict[str, Any], run: str | None) -> str:
        continued = self._continued(run)
        found = continued or self._named() or self._client.create_run(self._experiment(), run_name=name)
        self._id, had = found.info.run_id, found.data.params
        # The metrics that a run named by MLFLOW_RUN_ID has already are another job's.
        self._last_steps = json.loads(found.data.tags.get(_LAST_STEPS, "{}")) if continued else {}
        self._client.update_run(self._id, status="RUNNING")
        values = dict(_flattened(config))
        params = [self._entities.Param(key, value) for key, value in values.items() if key not in had]
        # A parameter cannot be changed once it is logged.
        changed = {key: value for key, value in values.items() if had.get(key, value) != value}
        tags = [self._entities.RunTag(f"resumed.{key}", value) for key, value in changed.items()]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        return self._id

    def log(self, rows: Sequence[Row]) -> None:
        last_steps, points, now = dict(self._last_steps), [], int(time.time() * 1000)
        for self._step, metrics in rows:
            for name, value in metrics.items():
                kind = "validation" if name.startswith("val_") else "training"
                if self._step > self._last_steps.get(kind, 0):
                    points.append(self._entities.Metric(_key(name), value, now, self._step))
                    last_steps[kind] = self._step
        tag = self._entities.RunTag(_LAST_STEPS, json.dumps(last_steps))
        self._client.log_batch(self._id, metrics=points, tags=[tag], synchronous=True)
        self._last_steps = last_steps

    def finish(self, status: str, summary: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        points = [self._entities.Metric(_key(f"result/{name}"), v, now, self._step) for name, v in summary.items()]
        self._client.log_batch(self._id, metrics=points, synchronous=True)
        self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))

    def _continued(self, run: str | None) -> Any:
        """None if it has been deleted since, or is on another server."""
        try:
            found = None if run is None else self._client.get_run(run)
        except self._refusal as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # A passing fault must not start a second run.
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    def _named(self) -> Any:
        run = os.environ.get("MLFLOW_RUN_ID")
        return self._client.get_run(run) if run else None

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or _DEFAULT_EXPERIMENT
        try:
            return self._client.create_experiment(name)
        except self._refusal:  # It exists, perhaps only since another job of the sweep made it a moment ago.
            if (found := self._client.get_experiment_by_name(name)) is None:
                raise
            return found.experiment_id


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield _key(f"{prefix}{key}"), value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    """In the characters that MLflow allows."""
    return re.sub(r"[^\w./ -]", "_", name)
