"""Run one job in this process, and leave its result.json however it ends."""

import contextlib
from dataclasses import asdict
from pathlib import Path

import torch

from ..control.controller import Controller
from ..distributed.ranks import Ranks
from ..memory.process import peak_resident_bytes
from ..memory.select import gpu_count
from ..spec.job import Job
from ..spec.progress import stage
from ..spec.result import Result
from ..training.console import Console
from ..training.loop import train
from ..training.runner import MakeRunner
from ..training.session import Session, for_this_process
from ..training.sharded import ShardedRunner
from ..training.signals import Signals
from ..training.whole_model import WholeModelRunner
from ..training.workers import worker_peak
from .bench import bench
from .dry_run import dry_run_on_gpu
from .evaluate import evaluate
from .export import export
from .failures import Failure, describe_failure, is_lost_peer, lost_peer
from .plan import plan
from .predict import predict
from .summary import evaluation_summary, hardware, memory_summary, training_summary, versions

RESERVED_BYTES = 32 * 1024


def run_job(job: Job) -> Result:
    """Never raises. Prints the progress and then a summary or one error; exit with the result's ``exit_code``."""
    run = _Run(job)
    with run.signals.installed(), contextlib.ExitStack() as cleanup:
        try:
            run.execute(cleanup)
        except BaseException as error:
            run.signals.deferred = True
            run.fail(error)
        run.conclude()
        with contextlib.suppress(Exception):  # the result is written, and nothing can change it now
            cleanup.close()
    return run.result


COMMANDS = {"train": train, "plan": plan, "bench": bench, "eval": evaluate}
WITHOUT_TRAINING_DATA = {"predict": predict, "export": export}


def _runner_for(job: Job) -> MakeRunner:
    if job.memory.strategy.name != "gpipe":
        return ShardedRunner if job.shard and job.nproc > 1 else WholeModelRunner
    # Imported late: torch.distributed.pipelining would raise the floor of every other job.
    from ..pipeline.running.runner import PipelineRunner

    return PipelineRunner


class _Run:
    def __init__(self, job: Job) -> None:
        self.result = Result(strategy=job.memory.strategy.name, versions=versions())
        self.signals = Signals()
        self._job, self._ranks = job, Ranks()
        self._console = Console(speaks=self._ranks.first)
        self._controller: Controller | None = None
        self._failure: Failure | None = None
        self._in_step = True  # with the other processes, so that metrics can still be exchanged
        self._reserve: Path = job.folder / ".reserved"

    def execute(self, cleanup: contextlib.ExitStack) -> None:
        job, ranks = self._job, self._ranks
        if ranks.first:
            job.folder.mkdir(parents=True, exist_ok=True)
            self._reserve.write_bytes(b"\xff" * RESERVED_BYTES)  # room for result.json on a disk that fills up
        if job.threads is not None:
            torch.set_num_threads(job.threads)
        findings = dry_run_on_gpu(job, ranks, _runner_for(job))
        cleanup.callback(ranks.leave)
        ranks.join(cuda=ranks.size > 1 and gpu_count(job.memory.device) > 0)
        self.signals.deferred = ranks.size > 1  # several processes stop only where they can agree to
        with ranks.together():
            job = for_this_process(job, ranks)
            self._controller = Controller(job.memory, measure=job.command == "bench", plan_only=job.command == "plan")
            cleanup.callback(self._controller.close)
            self._controller.findings = findings
        self.result.hardware = hardware(self._controller.device, ranks.size)
        if job.command in WITHOUT_TRAINING_DATA:
            WITHOUT_TRAINING_DATA[job.command](job, self._controller, self._console)
            return
        session = Session(job, self._controller, ranks, self._console, self.signals, cleanup, _runner_for(job))
        try:
            with stage(f"Running {job.command}", only_if_slow=True):  # for whatever has no stage of its own
                COMMANDS[job.command](session, self.result)
        finally:
            self.result.worker_peak_bytes = worker_peak(session) or None
        self.signals.deferred = True

    def fail(self, error: BaseException) -> None:
        ranks, failure = self._ranks, describe_failure(error)
        self._in_step = ranks.size == 1 or error is ranks.agreed
        if not self._in_step:
            if is_lost_peer(error):
                failure = lost_peer()
            else:
                failure.message = f"Process {ranks.rank} of {ranks.size}: {failure.message}"
                ranks.post_failure(asdict(failure))
            if posted := ranks.posted_failure():
                failure = Failure(**posted)
        self._failure = failure

    def conclude(self) -> None:
        result, failure, share = self.result, self._failure, self._job.memory.budget.share
        self._measure()
        if failure is None:
            result.status, result.exit_code = "ok", 0
        else:
            result.status, result.error, result.exit_code = failure.status, failure.message, failure.exit_code
            result.minimum_budget_bytes = failure.minimum_bytes or result.minimum_budget_bytes
        if self._ranks.first:
            self._write_result()
        if failure is not None:
            self._console.error(f"{failure.trace or ''}error: {failure.message}")
        elif self._job.command == "train":
            self._console.say(training_summary(result, self._job, share))
        elif self._job.command == "eval":
            self._console.say(evaluation_summary(result, self._job, share))
        else:
            memory = "" if self._job.command == "plan" else f"{memory_summary(result, share)}\n"
            self._console.say(f"{memory}folder: {self._job.folder}")
        if self._in_step:
            with contextlib.suppress(RuntimeError):
                self._ranks.max([0])  # torchrun kills the first process as soon as another exits with an error

    def _measure(self) -> None:
        """Each metric is the largest among the processes."""
        usages = [
            {"peak_bytes": peak_resident_bytes()}
            if self._controller is None
            else asdict(self._controller.report.usage())
        ]
        if workers := self.result.worker_peak_bytes:
            usages[0]["worker_peak_bytes"] = workers
            if self.result.hardware["device"] == "cpu":
                usages[0]["peak_bytes"] = max(usages[0]["peak_bytes"], workers)
        if self._in_step:
            with contextlib.suppress(RuntimeError):
                usages = self._ranks.gather(usages[0])
        for name in {name for usage in usages for name in usage}:
            values = [usage[name] for usage in usages if usage.get(name) is not None]
            setattr(self.result, name, max(values, default=None))

    def _write_result(self) -> None:
        try:
            self._reserve.unlink(missing_ok=True)
            self.result.write(self._job.folder)
        except OSError as error:
            self._console.error(f"error: Could not write result.json in {self._job.folder}: {error.strerror}.")
            self.result.exit_code = self.result.exit_code or 1
