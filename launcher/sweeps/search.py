"""Let one of Hydra's sweeper plugins, such as Optuna's, choose a sweep's jobs from the scores of the earlier ones."""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from tightfit.engine.spec.errors import ConfigError, TightfitError
from tightfit.engine.spec.metric_names import BUILT_IN
from tightfit.engine.spec.result import Result

from ..config.schema import OBJECTIVES
from ..jobs.callbacks import hydra_config, importing_from_cwd
from ..jobs.console import printable, say
from ..jobs.folder import result_of
from ..jobs.spec import JobSpec
from ..request import Request
from .task import is_finished

RunJobs = Callable[[list[JobSpec]], list[JobSpec]]


class TrialLauncher(Launcher):
    """What the sweeper takes for Hydra's launcher. Its task function runs a whole batch of trials."""

    __module__ = "hydra_plugins.tightfit"  # Hydra takes plugins from that package only

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._run = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._run(job_overrides, initial_job_idx)


class _Halted(Exception):
    """By a signal or by ``fail_fast``."""


def search(request: Request, folder: Path, run: RunJobs, halted: Callable[[], bool]) -> bool:
    """Whether the sweeper came to its end with a score."""
    first = request.specs[0]
    trials = _Trials(request, run, halted)
    plugins = {
        "launcher": {"_target_": f"{TrialLauncher.__module__}.{TrialLauncher.__name__}"},
        "sweeper": _sweeper_settings(first, trials.directions),
    }
    config = hydra_config(replace(first, folder=folder, sweep_folder=folder, hydra=first.hydra | plugins))
    context = HydraContext(config_loader=request.space.catalog.loader, callbacks=cast(Any, Callback()))
    sys.modules[TrialLauncher.__module__] = sys.modules[__name__]
    Plugins.instance().register(TrialLauncher)
    try:
        with importing_from_cwd():
            sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=trials, config=config)
            sweeper.sweep([axis.argument for axis in request.space.axes if axis.is_swept])
    except _Halted:
        return False
    except (ConfigError, OSError):
        raise
    except Exception as error:  # the plugin's own: a setting that it rejects, or too many failed trials
        reason = printable(" ".join(str(error).splitlines()[:2])) or type(error).__name__
        if not trials.scores:
            raise ConfigError(f"hydra.sweeper ran no trial: {trials.mistake or reason}") from None
        say(f"error: The search stopped: {reason}", error=True)
        return False
    return trials.conclude()


def _sweeper_settings(spec: JobSpec, directions: list[str]) -> dict[str, Any]:
    sweeper = copy.deepcopy(spec.hydra["sweeper"])
    if "direction" in sweeper:
        sweeper["direction"] = directions if len(directions) > 1 else directions[0]
    # The same command then proposes the same trials, finds them finished, and so continues. With a storage the
    # study itself remembers, and two launchers that share it must not propose the same.
    if sweeper.get("sampler", {}).get("seed", 0) is None and not sweeper.get("storage"):
        sweeper["sampler"]["seed"] = spec.config["seed"] % 2**32
    return sweeper


def _directions(spec: JobSpec) -> list[str]:
    objectives, given = spec.config["objective"] or ["loss"], spec.hydra["sweeper"].get("direction")
    if given is not None:
        directions = given if isinstance(given, list) else [given]
        if len(directions) != len(objectives) or not set(directions) <= {"minimize", "maximize"}:
            raise ConfigError(f"hydra.sweeper.direction must be minimize or maximize for each of {objectives}.")
        return directions
    higher_is_better = OBJECTIVES | {f"val_{name}": higher for name, higher in BUILT_IN.items()}
    own = {f"val_{metric['name']}" for metric in spec.config["metrics"] if isinstance(metric, dict)}
    if unknown := own.intersection(objectives):
        raise ConfigError(f"objective={unknown.pop()} needs hydra.sweeper.direction=maximize or minimize. Add one.")
    return ["maximize" if higher_is_better[name] else "minimize" for name in objectives]


class _Trials:
    def __init__(self, request: Request, run: RunJobs, halted: Callable[[], bool]) -> None:
        self._space, self._run, self._halted = request.space, run, halted
        self._objectives: list[str] = request.specs[0].config["objective"]
        self.directions = _directions(request.specs[0])
        self._counts_failures = request.specs[0].hydra["sweeper"].get("max_failure_rate", 1) < 1
        self.scores: dict[str, tuple[Sequence[str], list[float] | None]] = {}  # with the choices, by job
        self.mistake: ConfigError | None = None

    def __call__(self, batch: Sequence[Sequence[str]], first_number: int = 0) -> list[JobReturn]:
        specs, returns = {}, {}
        for index, chosen in enumerate(batch):
            try:
                specs[index] = self._space.trial(list(chosen), first_number + index)
            except ConfigError as error:  # values that do not go together
                say(f"Skipped {printable(' '.join(chosen))}: {error}", error=True)
                self.mistake, returns[index] = error, self._failed(str(error))
        placed = self._run(list(specs.values())) if specs else []
        if self._halted():
            raise _Halted
        for index, spec in zip(specs, placed, strict=True):
            result = result_of(spec) or Result()
            score = self._score(result)
            self.scores[spec.folder.name] = batch[index], score
            if score is None and result.status == "ok":
                say(f"Job {spec.folder.name} measured no {' or '.join(self._objectives)}.", error=True)
            if score is not None or is_finished(result):
                returns[index] = _completed_trial(score or self._worst)
            else:
                returns[index] = self._failed(f"Job {spec.folder.name}: {result.error}")
        return [returns[index] for index in range(len(batch))]

    def conclude(self) -> bool:
        scored = {job: (chosen, score) for job, (chosen, score) in self.scores.items() if score}
        if scored and len(self.directions) == 1:
            job = (min if self.directions == ["minimize"] else max)(scored, key=lambda job: scored[job][1])
            chosen, [value] = scored[job]
            say(f"\nBest {self._objectives[0]}: {value:.6g}, in job {job}: {printable(' '.join(chosen))}")
        elif not self.scores and self.mistake:
            raise ConfigError(f"No trial could run. {self.mistake}")
        elif not scored:
            say("error: No trial gave a score within its budget and gates, so none is best.", error=True)
        return bool(scored)

    @property
    def _worst(self) -> list[float]:
        """The score of a trial that has none, from which the sampler learns to stay away."""
        return [math.inf if direction == "minimize" else -math.inf for direction in self.directions]

    def _failed(self, message: str) -> JobReturn:
        if not self._counts_failures:
            return _completed_trial(self._worst)
        return JobReturn(status=JobStatus.FAILED, _return_value=TightfitError(message))

    def _score(self, result: Result) -> list[float] | None:
        if result.status != "ok":
            return None
        self._objectives = self._objectives or ["loss" if result.val_loss is None else "val_loss"]
        score: list[Any] = [result.metric(name) for name in self._objectives]
        return None if None in score else score


def _completed_trial(score: list[float]) -> JobReturn:
    return JobReturn(status=JobStatus.COMPLETED, _return_value=score if len(score) > 1 else score[0])
