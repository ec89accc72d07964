"""Carry out one job from start to end: run it, compare it and hold it to its gates."""

from dataclasses import replace
from pathlib import Path

from tightfit.engine.spec.environment import reveal
from tightfit.engine.spec.paths import AUTO, checkpoints_of, checkpoints_to_resume
from tightfit.engine.spec.result import Result

from ..config.clashes import under_torchrun
from .baseline import measure_baseline, share_as_baseline
from .callbacks import Hooks
from .console import say
from .folder import begin, is_recorded, result_of, save_result
from .gates import CHECK_FAILED, Check, check_gates, slowdown
from .inputs import changed_inputs, listed
from .signals import Stop
from .spec import JobSpec
from .supervisor import supervise
from .verify import compare, verdict

_UNCHECKED = "The run has not been compared with plain training: that is still going, or its launcher was killed."


def run_spec(spec: JobSpec, stop: Stop, hooks: Hooks | None) -> Result:
    """``hooks`` is None in the launchers of torchrun's later ranks, which only run their process."""
    if spec.command == "train" and (spec.sweep_folder is not None or spec.config["resume"] == AUTO):
        # Every rank's launcher comes to the same answer: the first changes nothing that the answer rests on.
        earlier = result_of(spec) if is_recorded(spec) else None
        if earlier is not None and earlier.exit_code in (0, CHECK_FAILED):
            say(f"The job in {spec.folder} is finished: {earlier.error or earlier.status}")
            _warn_of_changed_inputs(spec, spec.folder, "Its result is the old one: name another folder to train anew.")
            return earlier
        spec = replace(spec, continues=bool(checkpoints_of(spec.folder)))
    if hooks is None:
        return supervise(spec, stop)
    if spec.continues or spec.config["resume"] not in (None, AUTO):
        resumed = spec.folder if spec.continues else checkpoints_to_resume(Path(spec.config["resume"]))[0].parents[1]
        _warn_of_changed_inputs(spec, resumed, "This run continues it, and may differ from an uninterrupted one.")
    begin(spec)
    return hooks.around_job(spec, lambda: _run(spec, stop))


def _warn_of_changed_inputs(spec: JobSpec, run: Path, consequence: str) -> None:
    # Where one is gone, the job was moved or now names another, which its keys show.
    changed = [name for name in changed_inputs(run, Path(spec.cwd), {}) or () if Path(spec.cwd, reveal(name)).exists()]
    if changed:
        say(f"warning: {listed(changed)} changed after the run in {run} began. {consequence}", error=True)


def _run(spec: JobSpec, stop: Stop) -> Result:
    if spec.assumed:
        say(f"Assumed for this card, unless you set them: {spec.assumed}", spec.folder)
    if spec.command == "verify":
        say(f"Training under strategy={spec.strategy}, then under strategy=none.", spec.folder)
    result = supervise(spec, stop, quiet=spec.command == "verify")
    if result.status == "ok":
        if spec.command == "verify" or _needs_baseline(spec):  # a kill in the second run must not leave it `ok`
            save_result(spec.folder, replace(result, status="interrupted", exit_code=1, error=_UNCHECKED))
        result = _judge(spec, result, stop)
    save_result(spec.folder, result)
    return result


def _judge(spec: JobSpec, result: Result, stop: Stop) -> Result:
    checks: list[Check] = []
    plain = None
    if spec.command == "verify":
        plain_spec = spec.plain(spec.folder / "baseline")
        begin(plain_spec)
        plain = supervise(plain_spec, stop, quiet=True)
        if plain.status != "ok":
            message = f"Nothing was compared: the run under strategy=none ended as {plain.status}. {plain.error}"
            say(f"error: {message.partition('. ')[0]}.", spec.folder, error=True)
            return replace(result, status=plain.status, exit_code=plain.exit_code, error=message)
        checks += compare(spec, result, plain_spec.folder, plain)
    elif _needs_baseline(spec):
        share_as_baseline(spec, result)
        plain = result if spec.is_plain else measure_baseline(spec, stop)
        if plain.status == "interrupted":
            return replace(result, status=plain.status, exit_code=plain.exit_code, error=plain.error)
        if not spec.is_plain and plain.step_seconds and (factor := slowdown(result, plain)):
            line = f"slowdown: {factor:.2f}x plain training's median of {plain.step_seconds * 1000:.1f} ms"
            say(line, spec.folder, error=bool(spec.script))
    checks += check_gates(spec, result, plain)
    for check in checks:
        say(str(check), spec.folder, error=bool(spec.script))  # A script's standard output is its own.
    failed = [f"{check.name}: {check.detail}" for check in checks if not check.passed]
    if spec.command == "verify":
        say(verdict(spec, checks, result), spec.folder)
    return replace(result, status="failed", exit_code=CHECK_FAILED, error=". ".join(failed)) if failed else result


def _needs_baseline(spec: JobSpec) -> bool:
    benchmark = spec.command == "bench" and spec.config["baseline"] and not under_torchrun()
    return benchmark or spec.config["expect"]["slowdown"] is not None
