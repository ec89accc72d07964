"""A GPU job's dry run. CUDA does not survive a fork, so it is made before this process has started CUDA."""

import contextlib
import os

import torch

from ..control.controller import Controller
from ..control.dry_run import Findings
from ..distributed.ranks import Ranks
from ..profiling.forking import call_in_fork
from ..spec.errors import BudgetTooSmall
from ..spec.job import Job
from ..training.console import Console
from ..training.length import Length
from ..training.runner import MakeRunner
from ..training.session import Session, for_this_process
from ..training.signals import Signals


def dry_run_on_gpu(job: Job, ranks: Ranks, make_runner: MakeRunner) -> Findings | None:
    """A process of its own loads the data, builds the model and plans, as ``launch plan`` does. None for a CPU job."""
    is_planned = job.command in ("train", "bench") and job.memory.strategy.name != "gpipe"
    if not is_planned or job.memory.device == "cpu" or torch.cuda.is_initialized() or not torch.version.cuda:
        return None

    def plan_alone() -> Findings | None:
        if not torch.cuda.is_available():  # Not asked before the fork, since that opens the driver.
            return None
        own = for_this_process(job, ranks)
        os.environ.pop("RANK", None)
        controller = Controller(own.memory, plan_only=True)
        session = Session(
            own, controller, Ranks(), Console(speaks=False), Signals(), contextlib.ExitStack(), make_runner
        )
        with contextlib.suppress(BudgetTooSmall):  # It is among the findings.
            batches = session.build_from_start(updates=job.command == "train" or job.bench.optimizer_step)
            session.plan_run(batches, Length(session).steps) if job.command == "train" else session.plan(batches)
        return controller.findings

    return call_in_fork(plan_alone, may_wait=True)
