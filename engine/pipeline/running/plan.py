"""A pipeline's plan.json, and the text that ``launch plan`` makes of it."""

from dataclasses import asdict
from typing import Any

from ...control.report import FORMAT, Usage
from ...distributed.ranks import Ranks
from ...spec.budget import format_bytes
from ...spec.job import Job
from ..layout import Layout

_SIZES = (
    *("budget_bytes", "predicted_peak_bytes", "minimum_budget_bytes"),
    *("predicted_host_bytes", "predicted_disk_bytes", "predicted_disk_write_bytes"),
)


def idle_share(stages: int, microbatches: int) -> float:
    return (stages - 1) / (microbatches + stages - 1)


def gather_plan(job: Job, layout: Layout, ranks: Ranks, usage: Usage, weight_bytes: int) -> dict[str, Any]:
    """Call on every stage, with that stage's own measurements."""
    strategy, microbatches = job.memory.strategy, min(job.microbatches, job.batch_size)
    own: dict[str, Any] = {
        "units": layout.stage_names(ranks.rank),
        "microbatch_seconds": layout.stage_seconds(ranks.rank),
        "weight_bytes": weight_bytes,
    }
    stages = ranks.gather(own | {key: asdict(usage)[key] for key in _SIZES})
    return {
        "format": FORMAT,
        "strategy": "gpipe",
        "balance": layout.balance,
        "microbatches": microbatches,
        "schedule": strategy.schedule,
        "checkpoint": strategy.checkpoint,
        "deferred_batch_norm": strategy.deferred_batch_norm,
        "idle_share": idle_share(len(stages), microbatches),
        "predicted_slowdown": _slowdown([s["microbatch_seconds"] for s in stages], microbatches, strategy.checkpoint),
        **{key: max((stage[key] for stage in stages if stage[key] is not None), default=None) for key in _SIZES},
        "shared": [name for name, holders in layout.holders.items() if len(holders) > 1],
        "stages": stages,
    }


def _slowdown(seconds: list[Any], microbatches: int, checkpoint: str) -> float | None:
    """One micro-batch crosses every stage, and the slowest paces the rest. A forward is a third of a pass."""
    if None in seconds or not sum(seconds):
        return None
    replays = {"always": microbatches, "except_last": microbatches - 1, "never": 0}[checkpoint]
    return (sum(seconds) + max(seconds) * (microbatches - 1 + replays / 3)) / (sum(seconds) * microbatches)


def describe_plan(name: str, plan: dict) -> str:
    """The text of ``launch plan``, from the contents of plan.json."""
    lines = [
        f"{name}: strategy=gpipe stages={len(plan['stages'])} microbatches={plan['microbatches']} "
        f"strategy.schedule={plan['schedule']} strategy.checkpoint={plan['checkpoint']}",
        f"  {'stage':<6}{'time':>10}{'weights':>10}{'peak':>10}  units",
    ]
    for index, stage in enumerate(plan["stages"]):
        units, seconds = stage["units"], stage["microbatch_seconds"]
        time = "-" if seconds is None else f"{seconds * 1e3:.1f}ms"
        listed = ", ".join(units) if len(units) <= 3 else f"{units[0]}, {units[1]} ... {units[-1]}"
        sizes = f"{_size(stage['weight_bytes']):>10}{_size(stage['predicted_peak_bytes']):>10}"
        lines.append(f"  {index:<6}{time:>10}{sizes}  {len(units)}: {listed}")
    lines.append("  time is one micro-batch's forward and backward")
    lines.append(f"  strategy.balance={str(plan['balance']).replace(' ', '')}, idle share {plan['idle_share']:.0%}")
    if plan["shared"]:
        lines.append(f"  held by several stages, with summed gradients: {', '.join(plan['shared'])}")
    lines.append(
        f"  per process: budget {_size(plan['budget_bytes'])}, predicted peak {_size(plan['predicted_peak_bytes'])}, "
        f"minimum budget {_size(plan['minimum_budget_bytes'], round_up=True)}"
    )
    if plan["predicted_slowdown"] is not None:
        lines.append(f"  predicted slowdown {plan['predicted_slowdown']:.2f}x of one process, given a device per stage")
    return "\n".join(lines)


def _size(size: int | None, round_up: bool = False) -> str:
    return "-" if size is None else format_bytes(size, round_up)
