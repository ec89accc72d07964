"""``launch plan``: build and plan a job as training would, and say what it will take."""

import math
from pathlib import PurePath

from ..spec.progress import stage
from ..spec.result import Result
from ..spec.words import rough_seconds
from ..training.length import Length
from ..training.session import Session

_ADAPTING = ("auto", "region", "dtr")  # The others have one plan, whatever the budget.


def plan(session: Session, result: Result) -> None:
    build_and_plan(session)
    report, job, data, say = session.controller.report, session.job, session.train.dataset, session.console.say
    say(session.runner.describe())
    card, size = job.memory.hardware.card, job.memory.budget.size
    if card and size and size > card.gigabytes * 2**30:
        say(f"This plan is for a larger card: the {job.memory.hardware.gpu} has {card.gigabytes}GiB, less than budget.")
    session.write_plan()
    decision = session.controller.limits.decision
    if decision is None or job.memory.strategy.name == "gpipe":  # whose report is that of one stage
        return
    result.predicted_slowdown = decision.slowdown
    if job.memory.strategy.name in _ADAPTING:
        with stage("Planning for the minimum budget", only_if_slow=True):
            say(report.describe_minimum())
    if hasattr(data, "__len__"):
        steps = math.ceil(len(data) / (job.batch_size * job.accumulate * job.nproc))
        result.seconds_per_epoch = seconds = steps * decision.step_seconds
        say(f"predicted epoch: {rough_seconds(seconds)}, for {len(data):,} samples in {steps:,} steps")
    if session.ranks.first:
        name = PurePath(str(job.arguments.get("model.name") or job.name)).name
        report.draw_plan(session.folder / "plan.png", name)


def build_and_plan(session: Session) -> None:
    """All that a job does before its first step."""
    if session.job.command == "bench":
        session.plan(session.build_from_start(updates=session.job.bench.optimizer_step))
    else:
        session.plan_run(session.build_from_start(), Length(session).steps)
