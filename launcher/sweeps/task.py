"""One piece of a sweep's work, in a form that can run here or be sent to another machine."""

from dataclasses import dataclass, replace

from tightfit.engine.spec.paths import checkpoints_of
from tightfit.engine.spec.result import Result

from ..jobs.baseline import measure_baseline
from ..jobs.order import Order
from ..jobs.run import run_order
from ..jobs.signals import Stop


def is_failure(result: Result) -> bool:
    """An infeasible budget is a finding."""
    return result.status not in ("ok", "infeasible")


@dataclass(frozen=True)
class Task:
    order: Order
    baseline: bool = False  # measure the order's plain training, and not the order itself

    def run(self, stop: Stop) -> Result:
        if self.baseline:
            return measure_baseline(self.order, stop)
        continues = self.order.command == "train" and bool(checkpoints_of(self.order.folder))
        return run_order(replace(self.order, continues=continues), stop)
