"""A GPU job's dry run. CUDA does not survive a fork, so it is made before this process has started CUDA."""

import contextlib
import ctypes
import os

import torch

from ..control.controller import Controller
from ..control.dry_run import Findings
from ..distributed.ranks import Ranks
from ..profiling.forking import call_in_fork
from ..spec.errors import BudgetTooSmall
from ..spec.job import Job
from ..spec.progress import announce_for_parent
from ..training.console import Console
from ..training.runner import MakeRunner
from ..training.session import Session, for_this_process
from ..training.signals import Signals
from .plan import build_and_plan


def dry_run_on_gpu(job: Job, ranks: Ranks, make_runner: MakeRunner) -> Findings | None:
    """A process of its own loads the data, builds the model and plans, as ``launch plan`` does. None for a CPU job."""
    is_planned = job.command in ("train", "bench") and job.memory.strategy.name != "gpipe"
    if not is_planned or job.memory.device == "cpu" or torch.cuda.is_initialized() or not _may_have_gpu():
        return None

    def plan_alone() -> Findings | None:
        if not torch.cuda.is_available():  # Not asked before the fork, since that starts the driver.
            return None
        announce_for_parent()
        own = for_this_process(job, ranks)
        os.environ.pop("RANK", None)
        controller = Controller(own.memory, plan_only=True)
        session = Session(
            own, controller, Ranks(), Console(speaks=False), Signals(), contextlib.ExitStack(), make_runner
        )
        with contextlib.suppress(BudgetTooSmall):  # It is among the findings.
            build_and_plan(session)
        return controller.findings

    return call_in_fork(plan_alone, may_wait=True)


def _may_have_gpu() -> bool:
    """Loading the driver's library does not start it."""
    if not torch.version.cuda or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
