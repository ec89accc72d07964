"""One piece of a sweep's work, in a form that can run here or be sent to another machine."""

from dataclasses import dataclass

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.result import Result

from ..jobs.baseline import measure_baseline
from ..jobs.callbacks import Hooks
from ..jobs.console import say
from ..jobs.folder import claimed
from ..jobs.gates import CHECK_FAILED
from ..jobs.run import run_spec
from ..jobs.signals import Stop
from ..jobs.spec import JobSpec


def is_failure(result: Result) -> bool:
    """An infeasible budget is a finding."""
    return result.status not in ("ok", "infeasible")


def is_finished(result: Result | None) -> bool:
    """Running it again would give the same. A crash, a timeout or an interruption might not."""
    return result is not None and result.exit_code in (0, 3, CHECK_FAILED)


def trips_fail_fast(spec: JobSpec, result: Result) -> bool:
    """A job that a scheduler stopped says nothing about the others."""
    return spec.config["fail_fast"] and is_failure(result) and result.status != "interrupted"


@dataclass(frozen=True)
class Task:
    spec: JobSpec
    hooks: Hooks | None  # None: measure the spec's plain training, and not the spec itself

    @property
    def baseline(self) -> bool:
        return self.hooks is None

    def run(self, stop: Stop) -> Result:
        if self.hooks is None:
            return measure_baseline(self.spec, stop)
        try:
            # The sweep's own lock does not cover a job that outlived an earlier launcher in a scheduler's queue.
            with claimed(self.spec.folder, named=True):
                return run_spec(self.spec, stop, self.hooks)
        except ConfigError as error:
            say(f"error: {error}", error=True)
            return Result(error=str(error), exit_code=error.exit_code)
