"""An order is one checked job as plain data, so that it can be sent to another process or machine."""

import copy
import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

# They steer the launcher and leave the job's result alone.
_STEERING_KEYS = ("fail_fast", "baseline", "timeout")
MEMORY_KEYS = ("strategy", "budget", "slices", "stages", "host_budget", "spill_dir", "spill_cache", "hardware")
_BOOKKEEPING_KEYS = ("expect", "resume", "save_every", "tensorboard", "logger")


@dataclass(frozen=True)
class Order:
    command: str
    name: str  # of the model option
    config: dict[str, Any]
    overrides: dict[str, str] = field(default_factory=dict)  # the typed keys that apply to this job
    environment: dict[str, str] = field(default_factory=dict)
    has_default_data: bool = False  # for a user's own model, where it may have been forgotten
    folder: Path = Path()
    sweep_folder: Path | None = None
    continues: bool = False  # from the checkpoint in its own folder
    cwd: str = field(default_factory=os.getcwd)

    @property
    def strategy(self) -> str:
        return self.config["strategy"]["name"]

    def identity(self) -> str:
        """Equal for two orders that are the same job."""
        return self._digest(_STEERING_KEYS)

    def workload(self) -> str:
        """Equal for two orders that train the same thing, in whatever memory."""
        return self._digest(_STEERING_KEYS + MEMORY_KEYS + _BOOKKEEPING_KEYS)

    def changed(self, **keys: Any) -> "Order":
        return replace(self, config=copy.deepcopy(self.config) | keys)

    def plain(self, folder: Path) -> "Order":
        """The same training under ``strategy=none``, with no budget, gates or checkpoints."""
        memory = {"strategy": {"name": "none"}, "budget": "auto", "slices": None, "stages": None, "host_budget": None}
        quiet = {"expect": dict.fromkeys(self.config["expect"]), "resume": None, "save_every": None}
        return replace(self.changed(**memory, **quiet, tensorboard=False, logger="none"), folder=folder)

    def _digest(self, without: tuple[str, ...]) -> str:
        kept = {key: value for key, value in self.config.items() if key not in without}
        return hashlib.sha256(json.dumps([self.command, kept], sort_keys=True).encode()).hexdigest()[:16]
