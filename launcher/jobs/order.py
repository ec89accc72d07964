"""An order is one checked job as plain data, so that it can be sent to another process or machine."""

import copy
import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config.settings import AUTO, RUN_FOLDER, SWEEP_FOLDER, map_text

# They steer the launcher and leave the job's result alone.
_STEERING_KEYS = ("fail_fast", "baseline", "timeout", "objective")
MEMORY_KEYS = (
    *("strategy", "budget", "slices", "stages", "shard", "host_budget", "spill_dir", "spill_cache", "hardware"),
)
_BOOKKEEPING_KEYS = ("expect", "resume", "save_every", "tensorboard", "logger")
# Keys that the first release lacks, with the values that mean what it did. A digest leaves those out, so that a sweep
# of that release still finds its finished jobs.
_NEWER_KEYS: dict[str, Any] = {
    "adapter": {"_target_": None},
    "logger": "none",
    "model.dtype": "float32",
    **dict.fromkeys(("shard", "strategy.split_products"), False),
    **{key: [] for key in ("param_groups", "metrics")},
    **dict.fromkeys(("eval_every", "keep_best", "patience", "hardware.memory_gbps", "expect.val_loss")),
}


@dataclass(frozen=True)
class Order:
    command: str
    name: str  # of the model option
    config: dict[str, Any]
    overrides: dict[str, str] = field(default_factory=dict)  # the typed keys that apply to this job
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own settings, resolved
    has_default_data: bool = False  # for a user's own model, where it may have been forgotten
    weights: str | None = None  # eval: the folder of weights to score
    folder: Path = Path()
    sweep_folder: Path | None = None
    continues: bool = False  # from the checkpoint in its own folder
    cwd: str = field(default_factory=os.getcwd)

    @property
    def strategy(self) -> str:
        return self.config["strategy"]["name"]

    @property
    def is_sharded(self) -> bool:
        return self.config["shard"] and self.config["nproc"] > 1

    @property
    def is_plain(self) -> bool:
        """Whether it is the training that a slowdown is measured against."""
        return self.strategy == "none" and not self.is_sharded

    @property
    def gates(self) -> dict[str, Any]:
        return {name: limit for name, limit in self.config["expect"].items() if limit is not None}

    @property
    def environment(self) -> dict[str, str]:
        variables = {name: str(value) for name, value in self.hydra.get("job", {}).get("env_set", {}).items()}
        if self.sweep_folder is not None and self.config["logger"] == "wandb":
            variables.setdefault("WANDB_RUN_GROUP", os.environ.get("WANDB_RUN_GROUP", self.sweep_folder.name))
        return variables

    def bound(self) -> "Order":
        """With the folders' names where ``${hydra:...}`` asked for them."""

        def bind(text: str) -> str:
            return text.replace(RUN_FOLDER, str(self.folder)).replace(SWEEP_FOLDER, str(self.sweep_folder))

        return replace(self, config=map_text(self.config, bind), hydra=map_text(self.hydra, bind))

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
        return replace(self.changed(**memory, **quiet, shard=False, tensorboard=False, logger="none"), folder=folder)

    def _digest(self, without: tuple[str, ...]) -> str:
        kept = copy.deepcopy({key: value for key, value in self.config.items() if key not in without})
        for key, unchanged in _NEWER_KEYS.items():
            parent, _, name = key.rpartition(".")
            node = kept.get(parent, {}) if parent else kept
            is_ours = node.get("_target_", "tightfit.").startswith("tightfit.")  # a user's model always took any key
            if is_ours and name in node and node[name] == unchanged:
                del node[name]
        if kept.get("resume") == AUTO:
            kept["resume"] = None
        job = [self.command, kept, *filter(None, [self.weights])]
        return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:16]
