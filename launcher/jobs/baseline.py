"""Plain training's time and peak, which a slowdown and a sweep's frontier are measured against."""

import shutil
import tempfile
from pathlib import Path

from tightfit.engine.spec.result import Result

from .console import say
from .folder import read_result, write_json
from .order import Order
from .signals import Stop
from .supervisor import supervise

BASELINE_STEPS = 10


def baseline_path(folder: Path, workload: str) -> Path:
    return folder / f"baseline-{workload}.json"


def measure_baseline(order: Order, stop: Stop) -> Result:
    """A few steps under ``strategy=none``. A sweep's jobs share the result, and only the result is kept."""
    path = baseline_path(order.sweep_folder or order.folder, order.workload())
    known = read_result(path) if order.sweep_folder else None
    if known is not None and known.status in ("ok", "infeasible"):
        return known
    say("Measuring plain training, to compare with.")
    scratch = Path(tempfile.mkdtemp(prefix=".baseline-", dir=path.parent))
    try:
        steps = min(order.config["steps"] or BASELINE_STEPS, BASELINE_STEPS)
        short = order.plain(scratch).changed(steps=steps, epochs=None, invariant_steps=None)
        short = short.changed(eval_every=None, keep_best=None, patience=None)
        result = supervise(short, stop, quiet=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    write_json(path, result.to_json())
    if result.status != "ok":
        say(f"Plain training ended as {result.status}, so there is nothing to compare with. baseline=false skips it.")
    return result


def share_as_baseline(order: Order, result: Result) -> None:
    """A sweep's own job under ``strategy=none`` saves the later ones from measuring it again."""
    if order.sweep_folder is not None and order.is_plain and order.command == "bench":
        write_json(baseline_path(order.sweep_folder, order.workload()), result.to_json())
