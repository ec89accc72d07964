"""Plain training's time and peak, which a slowdown and a sweep's frontier are measured against."""

import shutil
import tempfile
from pathlib import Path

from tightfit.engine.spec.result import Result

from .console import say
from .folder import read_result, write_json
from .signals import Stop
from .spec import JobSpec
from .supervisor import supervise

BASELINE_STEPS = 10


def baseline_path(folder: Path, workload: str) -> Path:
    return folder / f"baseline-{workload}.json"


def measure_baseline(spec: JobSpec, stop: Stop) -> Result:
    """A few steps under ``strategy=none``, or all of a script. A sweep's jobs share the result, the only thing kept."""
    path = baseline_path(spec.sweep_folder or spec.folder, spec.workload())
    known = read_result(path) if spec.sweep_folder else None
    if known is not None and known.status in ("ok", "infeasible"):
        return known
    say("Measuring plain training, to compare with.", error=bool(spec.script))
    scratch = Path(tempfile.mkdtemp(prefix=".baseline-", dir=path.parent))
    try:
        steps = min(spec.config["steps"] or BASELINE_STEPS, BASELINE_STEPS)
        short = spec.plain(scratch).changed(steps=steps, epochs=None, invariant_steps=None)
        short = short.changed(eval_every=None, keep_best=None, patience=None)
        result = supervise(short, stop, quiet=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    write_json(path, result.to_json())
    if result.status != "ok":
        say(f"Plain training ended as {result.status}, so there is nothing to compare with. baseline=false skips it.")
    return result


def share_as_baseline(spec: JobSpec, result: Result) -> None:
    """A sweep's own job under ``strategy=none`` saves the later ones from measuring it again."""
    if spec.sweep_folder is not None and spec.is_plain and spec.command == "bench":
        write_json(baseline_path(spec.sweep_folder, spec.workload()), result.to_json())
