"""Follow the metric that ``keep_best`` names: keep its best weights in best/, and say when patience has run out.

Patience is counted in the run's state, so a resumed run stops where the whole one would. best.json describes best/,
which may be newer than the checkpoint that a run resumes from; only better weights ever replace it.
"""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..saving.adapters import point_to_own_base
from ..saving.replacing import replace_folder
from ..saving.staging import staged, writing
from ..saving.weights import save_weights
from ..spec.errors import ConfigError
from ..spec.paths import replace_text
from .session import Session

FOLDER, RECORD = "best", "best.json"


class Best:
    def __init__(self, session: Session) -> None:
        job, directions = session.job, session.metrics.lower_is_better
        self._session, self._job, self._state = session, job, session.state
        self.watched = job.keep_best or ("val_loss" if job.patience else None)
        self._kept: dict[str, Any] | None = None  # the metric, step and value of best/
        metric = session.metrics.metric_of(self.watched or "val_loss")
        if metric is None:
            raise ConfigError(f"keep_best={self.watched} is not one of {', '.join(directions)}. Add it to metrics.")
        if directions[metric] is None:
            raise ConfigError(
                f"keep_best={self.watched}: that metric does not say whether higher is better. "
                "Set higher_is_better in its class."
            )
        self._sign = 1 if directions[metric] else -1

    @property
    def record(self) -> dict[str, Any] | None:
        """The best metric's ``step`` and ``value``."""
        return self._kept if self._job.keep_best else self._best_so_far()

    @property
    def is_out_of_patience(self) -> bool:
        waited = self._state.validation.get("waited", 0) if self._state.validation.get("figure") == self.watched else 0
        return self._job.patience is not None and waited >= self._job.patience

    def take_over(self, run: Path) -> None:
        """The best weights of the run that this one continues."""
        session, ranks = self._session, self._session.ranks
        kept = ranks.gather(_read_record(run) if ranks.first and self._job.keep_best else None)[0]
        if kept is None or kept["figure"] != self.watched:
            return
        if ranks.gather(run.resolve() != session.folder.resolve())[0]:
            folder, new = session.folder / FOLDER, session.folder / f".{FOLDER}.new"
            with staged(new, ranks) as partial, ranks.together(), writing(folder):
                if ranks.first:
                    shutil.copytree(run / FOLDER, partial, symlinks=True, dirs_exist_ok=True)
                    point_to_own_base(partial, folder)
            with ranks.together(), writing(folder):
                if ranks.first:
                    replace_folder(new, folder)
        self._note(kept)

    def check(self, metrics: Mapping[str, float | None]) -> None:
        if self.watched is not None and metrics.get(self.watched) is None:
            found = ", ".join(name for name, value in metrics.items() if value is not None)
            advice = f"It gives {found}: choose among those" if found else "No label of its data counts: check them"
            raise ConfigError(f"Validation gives no {self.watched}, which keep_best and patience follow. {advice}.")

    def observe(self, metrics: Mapping[str, Any]) -> bool:
        """Take this step's metrics. Returns whether they are the best so far."""
        if self.watched is None:
            return False
        session, state = self._session, self._state
        now = {"figure": self.watched, "step": state.step, "value": metrics[self.watched]}
        if self._job.keep_best and self._beats(now, self._kept):
            save_weights(session.folder / FOLDER, session.runner, session.controller, session.ranks, session.info)
            self._note(now)
        if state.validation.get("figure") != self.watched:
            state.validation = {"figure": self.watched, "best": None, "waited": 0}
        if self._beats(now, self._best_so_far()):
            state.validation |= {"best": now, "waited": 0}
            return True
        state.validation["waited"] += state.validation.get("step") != state.step  # A step waits once.
        return False

    def _best_so_far(self) -> dict[str, Any] | None:
        return self._state.validation.get("best") if self._state.validation.get("figure") == self.watched else None

    def _beats(self, ours: dict[str, Any], theirs: dict[str, Any] | None) -> bool:
        value = ours["value"]
        return math.isfinite(value) and (theirs is None or self._sign * value < self._sign * theirs["value"])

    def _note(self, kept: dict[str, Any]) -> None:
        self._kept, path = kept, self._session.folder / RECORD
        with self._session.ranks.together(), writing(path):
            if self._session.ranks.first:
                replace_text(path, json.dumps(kept, indent=2) + "\n")


def _read_record(run: Path) -> dict[str, Any] | None:
    try:
        saved = json.loads((run / RECORD).read_bytes())
        record = {"figure": saved["figure"], "step": int(saved["step"]), "value": float(saved["value"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if (run / FOLDER).is_dir() else None
