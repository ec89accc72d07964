"""Every key of a config, with its default and its check: the engine's keys, and those that only the launcher reads."""

import os
import re
from typing import Any

from tightfit.engine.spec import checks
from tightfit.engine.spec.checks import Check, flag, optional, whole
from tightfit.engine.spec.job import BenchOptions, Generation, Job
from tightfit.engine.spec.keys import Key, from_config, keys_of
from tightfit.engine.spec.options import Hardware, MemoryOptions, Strategy
from tightfit.engine.spec.words import match, show

from .settings import Config

# What a search can aim at besides the metrics, and whether higher is better.
OBJECTIVES = {"samples_per_second": True} | dict.fromkeys(
    (
        *("loss", "val_loss", "step_seconds", "peak_bytes", "tensor_peak_bytes", "minimum_budget_bytes"),
        *("predicted_peak_bytes", "predicted_step_seconds"),
    ),
    False,
)


def _objectives(key: str, value: Any) -> list[str]:
    return [match(show(name), OBJECTIVES) or checks.val_metric(key, name) for name in checks.items(value)]


# They steer the launcher, and leave a job's result alone.
STEERING_KEYS = {
    "timeout": Key(None, optional(checks.duration)),
    "fail_fast": Key(False, flag),  # stop a sweep at the first job that fails
    "baseline": Key(True, flag),  # also measure plain training, in bench and in a sweep over memory keys
    "objective": Key([], _objectives),  # what a search improves; none is val_loss, or else loss
}
_GATES = {
    "peak": checks.size,
    "loss": checks.real(),
    "val_loss": checks.real(),
    "val_accuracy": checks.accuracy,
    "slowdown": checks.multiple,
}
# Options of a strategy that are written without `strategy.` in front.
CUT_KEYS = {name: keys_of(Strategy)[name] for name in ("slices", "stages")}
STRATEGY_KEYS = {f"strategy.{name}": key for name, key in keys_of(Strategy).items() if name not in CUT_KEYS}
# The keys that every job has.
KEYS: dict[str, Key] = {
    **keys_of(MemoryOptions),
    **CUT_KEYS,
    **{f"hardware.{name}": key for name, key in keys_of(Hardware).items()},
    **keys_of(Job),
    **{f"generation.{name}": key for name, key in keys_of(Generation).items()},
    **{f"expect.{name}": Key(None, optional(check)) for name, check in _GATES.items()},
    **STEERING_KEYS,
    **keys_of(BenchOptions),
}
DECLARED = KEYS | STRATEGY_KEYS
# An option's file gives its target's arguments their defaults. These are checked where the chosen option has them.
CHECKS: dict[str, Check] = {
    **{name: key.check for name, key in DECLARED.items()},
    **{f"optimizer.{name}": check for name, check in checks.OPTIMIZER_OPTIONS.items()},
    "adapter.r": whole(1),
    "adapter.dropout": checks.below_one,
    "scheduler.warmup_steps": checks.count_or_share,
    "scheduler.final_factor": checks.not_negative,
    "scheduler.every": whole(1),
    "scheduler.gamma": checks.positive,
}


def defaults() -> Config:
    config: Config = {}
    for name, key in KEYS.items():
        parent, _, leaf = name.rpartition(".")
        (config.setdefault(parent, {}) if parent else config)[leaf] = key.default
    return config


def strategy_defaults(strategy: Any) -> Config:
    own = {name.partition(".")[2]: key.default for name, key in STRATEGY_KEYS.items() if strategy in key.strategies}
    return {"name": strategy} | own


def memory_options(config: Config, command: str) -> MemoryOptions:
    return from_config(
        MemoryOptions,
        config,
        strategy=from_config(Strategy, config["strategy"], slices=config["slices"], stages=config["stages"]),
        hardware=from_config(Hardware, config["hardware"], is_at_hand=command != "plan"),
        local_processes=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def is_metric_gate(key: str) -> bool:
    return re.fullmatch(r"expect\.val_\w+", key) is not None
