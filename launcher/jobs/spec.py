"""A job spec is one checked job as plain data, so that it can be sent to another process or machine."""

import copy
import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tightfit.engine.spec.keys import keys_of
from tightfit.engine.spec.options import MemoryOptions
from tightfit.engine.spec.paths import AUTO, RUN_FOLDER, SWEEP_FOLDER

from ..config.schema import CUT_KEYS, DECLARED, STEERING_KEYS
from ..config.script_keys import script_config
from ..config.settings import flatten, map_text, overlaid
from ..config.upgrade import without_usual_task

MEMORY_KEYS = ("strategy", "shard", "hardware", *CUT_KEYS, *(key for key in keys_of(MemoryOptions) if key != "device"))


@dataclass(frozen=True)
class JobSpec:
    command: str
    name: str  # of the model option
    config: dict[str, Any]
    overrides: dict[str, str] = field(default_factory=dict)  # the typed keys that apply to this job
    hydra: dict[str, Any] = field(default_factory=dict)  # Hydra's own settings, resolved
    has_default_data: bool = False  # for a user's own model, where it may have been forgotten
    weights: str | None = None  # eval and predict: the folder of weights to use
    templates: dict[str, Any] = field(default_factory=dict)  # the keys that read the environment, unresolved
    assumed: str = ""  # the keys that were filled in for hardware.gpu
    script: list[str] = field(default_factory=list)  # run: the script and its arguments
    prompt: str | None = None
    folder: Path = Path()
    sweep_folder: Path | None = None
    continues: bool = False  # from the checkpoint in its own folder
    cwd: str = field(default_factory=os.getcwd)

    @property
    def strategy(self) -> str:
        return self.config["strategy"]["name"]

    @property
    def own_config(self) -> dict[str, Any]:
        """The keys that its command takes."""
        return script_config(self.config) if self.script else self.config

    @property
    def public_config(self) -> dict[str, Any]:
        """The config that may be stored and shown: it has ``${oc.env:...}`` where the job has the variable's value."""
        return overlaid(self.own_config, self.templates)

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

    def bound(self) -> "JobSpec":
        """With the folders' names where ``${hydra:...}`` asked for them."""

        def bind(text: str) -> str:
            return text.replace(RUN_FOLDER, str(self.folder)).replace(SWEEP_FOLDER, str(self.sweep_folder))

        return replace(self, config=map_text(self.config, bind), hydra=map_text(self.hydra, bind))

    def identity(self) -> str:
        """Equal for two specs that are the same job."""
        return self._digest()

    def workload(self) -> str:
        """Equal for two specs that train the same thing, in whatever memory."""
        return self._digest(*MEMORY_KEYS, "expect", "resume", "logger")

    def changed(self, **keys: Any) -> "JobSpec":
        templates = {key: written for key, written in self.templates.items() if key not in keys}
        return replace(self, config=copy.deepcopy(self.config) | keys, templates=templates)

    def plain(self, folder: Path) -> "JobSpec":
        """The same training under ``strategy=none``, with no budget, gates or checkpoints."""
        memory = {"strategy": {"name": "none"}, "budget": "auto", "slices": None, "stages": None, "host_budget": None}
        quiet = {"expect": dict.fromkeys(self.config["expect"]), "resume": None, "save_every": None}
        return replace(self.changed(**memory, **quiet, shard=False, logger="none"), folder=folder)

    def _digest(self, *without: str) -> str:
        """Keys at their defaults are left out, so that a release that adds a key still knows its earlier jobs."""
        ignored = (*without, *STEERING_KEYS, "save_every")
        config = {key: value for key, value in self.config.items() if key not in ignored}
        if config.get("resume") == AUTO:
            del config["resume"]
        flat = without_usual_task(flatten(config))
        kept = {key: value for key, value in flat.items() if not (isinstance(value, dict) or _is_unset(key, flat))}
        job = [self.command, kept, *filter(None, [self.weights, self.script, self.prompt])]
        return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:16]


def _is_unset(key: str, flat: dict[str, Any]) -> bool:
    if key in DECLARED:
        return flat[key] == DECLARED[key].default
    # A user's own target may tell null from no argument.
    return flat[key] is None and (flat.get(f"{key.partition('.')[0]}._target_") or "tightfit.").startswith("tightfit.")
