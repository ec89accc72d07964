"""Watch a job's processes until they end, and say what the job came to, also when they died without saying."""

import math
import select
import signal
import sys
import time
from dataclasses import dataclass, field, replace

from tightfit.engine.spec.paths import checkpoints_of
from tightfit.engine.spec.result import Result, with_resume_advice

from .console import Channel, say
from .folder import count_steps, is_first_rank, save_result
from .processes import TIMEOUT_GRACE, Rank, oom_kills, signal_name, started, with_stages
from .script import run_script
from .signals import Stop
from .spec import JobSpec

PEER_GRACE = 3.0  # seconds for the other ranks to notice that one has failed
EXIT_GRACE = 30.0  # seconds for a job that is done to exit, which a thread of the user's may prevent
# Each look takes a core from the job, whose other threads then wait. So looks are rare until the job is ending.
_CALM_SECONDS, _POLL_SECONDS = 0.5, 0.02
_DEFAULT_DATA = "The job names no data, so it has the default: data=pydoc, rows of text. For other data, add data=NAME."


@dataclass
class _Ending:
    timed_out: bool = False
    died: Rank | None = None  # the first to end without a report
    reports: list[Result | None] = field(default_factory=list)


def supervise(spec: JobSpec, stop: Stop, *, quiet: bool = False) -> Result:
    """Run the spec and leave result.json in its folder. ``quiet`` keeps its progress out of the console."""
    spec = with_stages(spec).bound()
    if spec.script:
        return run_script(spec, stop, quiet)
    log = spec.folder if is_first_rank() else None
    out, err = Channel(None if quiet else sys.stdout, log), Channel(sys.stderr, log)
    earlier_kills = oom_kills()
    try:
        with started(spec, out.inlet, err.inlet) as ranks:
            ending = _wait(ranks, out, err, spec.config["timeout"], stop)
        if ending.timed_out and (first := ending.reports[0]) and first.status == "interrupted":
            err.retract(f"error: {first.error}")  # it knows only of the signal
    finally:
        out.close()
        err.close()
    reported = ending.reports[0]
    result = reported or Result(strategy=spec.strategy, steps=count_steps(spec.folder))
    if ending.timed_out and result.status != "ok":
        message = f"The job was stopped at timeout={spec.config['timeout']:g}s. Raise timeout, or lower steps."
        if result.saved_step is not None:
            holder = spec.folder if checkpoints_of(spec.folder) else spec.config["resume"]
            message = with_resume_advice(message, result.saved_step, holder)
        result = replace(result, status="failed", exit_code=1, error=message)
    elif stop.signal and reported is None:
        message = "Interrupted before a checkpoint of the current step could be saved."
        result = replace(result, status="interrupted", exit_code=128 + stop.signal, error=message)
    elif ending.died is not None:
        result = _death(result, ending.died, len(ranks), oom_kills() > earlier_kills, err.last_line)
    elif reported is None:
        result = next((report for report in ending.reports if report and report.exit_code), result)
    if stop.signal and result is reported and (result.status, result.saved_step) == ("failed", result.steps):
        # A scheduler signals every process, and the job may need one that dies of it, such as a video decoder.
        result = replace(result, status="interrupted", exit_code=128 + stop.signal)
    elif result is not reported:
        say(f"error: {result.error}", log, error=True)
    elif spec.has_default_data and (result.status, result.exit_code, result.steps) == ("failed", 1, 0):
        say(_DEFAULT_DATA, log, error=True)
        result = replace(result, error=f"{result.error} {_DEFAULT_DATA}")
    save_result(spec.folder, result)
    return result


def _wait(ranks: list[Rank], out: Channel, err: Channel, timeout: float | None, stop: Stop) -> _Ending:
    ending, running, asked, channels = _Ending(), list(ranks), False, (out, err)
    stop_at, kill_at = time.monotonic() + (timeout or math.inf), math.inf
    outlets, alarms = [channel.outlet for channel in channels], [stop.bell[0], *(rank.report_pipe for rank in ranks)]
    while running and time.monotonic() < kill_at and not stop.at_once:
        ready = select.select(outlets + alarms, [], [], _CALM_SECONDS if alarms else _POLL_SECONDS)[0]
        if set(ready) & set(alarms):  # A signal has come, or a rank has reported or died.
            alarms = []
        for channel in channels:
            if channel.outlet in ready:
                channel.copy()
        if not asked and (stop.signal or time.monotonic() > stop_at):
            asked, ending.timed_out = True, stop.signal is None
            if ending.timed_out:
                kill_at = min(kill_at, time.monotonic() + TIMEOUT_GRACE)
                err.hold()
            for rank in running:
                rank.process.send_signal(stop.signal or signal.SIGTERM)
        for rank in list(running):
            ended = rank.process.poll() is not None
            report = rank.report()  # read while it runs too, or a long report would fill the pipe
            if ended:
                running.remove(rank)
                ending.died = ending.died or (rank if report is None else None)
                if report is None or report.status not in ("ok", "interrupted"):
                    kill_at = min(kill_at, time.monotonic() + PEER_GRACE)
        if all(rank.report() for rank in ranks):
            kill_at = min(kill_at, time.monotonic() + EXIT_GRACE)
    ending.reports = [rank.report() for rank in ranks]
    return ending


def _death(result: Result, rank: Rank, count: int, oom_killed: bool, last_line: str) -> Result:
    who = f"Rank {rank.number} of {count}" if count > 1 else "The job's process"
    code = rank.process.returncode
    if code == -signal.SIGKILL and oom_killed:
        message = f"{who} was killed by the kernel for want of memory. Set a lower budget, or lower batch_size."
        return replace(result, status="oom", exit_code=1, error=message)
    if code < 0:
        message = f"{who} was killed by {signal_name(-code)}."
    else:
        message = f"{who} exited with code {code} before the job was done."
    if last_line and count == 1:
        message += f" Its last output was: {last_line[:500]}"
    return replace(result, status="failed", exit_code=1, error=message)
