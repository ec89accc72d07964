"""Plain training's time and peak, which a slowdown and a sweep's frontier are measured against."""

import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from tightfit.engine.result import Result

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
    if known is not None and known.status == "ok":
        return known
    say("Measuring plain training, to compare with.")
    scratch = Path(tempfile.mkdtemp(prefix=".baseline-", dir=path.parent))
    try:
        steps = min(order.config["steps"] or BASELINE_STEPS, BASELINE_STEPS)
        short = order.plain(scratch).changed(steps=steps, epochs=None, invariant_steps=None)
        result = supervise(replace(short, sweep_folder=None), stop, quiet=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    write_json(path, asdict(result))
    return result
