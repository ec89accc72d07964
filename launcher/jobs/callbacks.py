"""Call Hydra's callbacks, with the config and the job's outcome in the forms that Hydra gives them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log, env_override
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from tightfit.engine.spec.errors import ConfigError, TightfitError
from tightfit.engine.spec.result import Result

from ..config.interpolation import escaped
from .console import say
from .spec import JobSpec


def hydra_config(spec: JobSpec) -> DictConfig:
    """The job's keys and its ``hydra`` node, which also becomes what ``HydraConfig.get()`` returns."""
    spec = spec.bound()
    config = OmegaConf.create(escaped(spec.config))
    config.hydra = OmegaConf.merge(OmegaConf.structured(HydraConf), escaped(spec.hydra))
    HydraConfig.instance().set_config(config)
    return config


@contextlib.contextmanager
def importing_from_cwd() -> Iterator[None]:
    """A user's code is found in the working directory. It comes last here, so that it shadows no library."""
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


class Hooks:
    """The callbacks of one command. They live in the launcher, so they take nothing from a job's budget."""

    def __init__(self, spec: JobSpec) -> None:
        self._first = spec
        self._callbacks: list[Any] = []
        try:
            if "hydra_logging" in spec.hydra:
                settings = hydra_config(spec).hydra
                configure_log(settings.hydra_logging, settings.verbose)
            if spec.hydra.get("callbacks"):
                with importing_from_cwd():
                    self._callbacks = [instantiate(each) for each in hydra_config(spec).hydra.callbacks.values()]
        except (HydraException, ValueError, TypeError) as error:
            key = "callbacks" if spec.hydra.get("callbacks") else "hydra_logging"
            reason = " ".join(str(error).splitlines()[:2])
            raise ConfigError(f"hydra.{key} cannot be set up: {reason}") from None

    @classmethod
    def of_sweep(cls, spec: JobSpec, folder: Path) -> "Hooks":
        return cls(replace(spec, folder=folder, sweep_folder=folder))

    @contextlib.contextmanager
    def around_sweep(self) -> Iterator[None]:
        self._notify("on_multirun_start", self._first)
        try:
            yield
        finally:
            self._notify("on_multirun_end", self._first)

    def around_job(self, spec: JobSpec, run: Callable[[], Result]) -> Result:
        if not self._callbacks:
            return run()
        if spec.sweep_folder is None:
            self._notify("on_run_start", spec)
        with env_override(spec.bound().environment):
            self._notify("on_job_start", spec, task_function=lambda _: run())
        result = run()
        returned = _job_return(spec, hydra_config(spec), result)
        self._notify("on_job_end", spec, job_return=returned)
        if spec.sweep_folder is None:
            self._notify("on_run_end", spec, job_return=returned)
        return result

    def _notify(self, event: str, spec: JobSpec, **arguments: Any) -> None:
        """As in Hydra, an end is announced in reverse, and a callback that fails does not stop the job."""
        if not event.startswith("on_job"):
            arguments["config_name"] = self._first.hydra["job"]["config_name"]
        for callback in self._callbacks[:: -1 if event.endswith("end") else 1]:
            try:
                getattr(callback, event)(config=hydra_config(spec), **arguments)
            except Exception as error:
                say(f"warning: {type(callback).__name__}.{event} raised {type(error).__name__}: {error}", error=True)


def _job_return(spec: JobSpec, config: DictConfig, result: Result) -> JobReturn:
    returned = JobReturn(
        overrides=spec.hydra["overrides"]["task"],
        cfg=OmegaConf.masked_copy(config, list(spec.config)),
        hydra_cfg=cast(DictConfig, HydraConfig.instance().cfg),
        working_dir=str(spec.folder) if spec.hydra["job"]["chdir"] else spec.cwd,
        task_name=spec.hydra["job"]["name"],
        status=JobStatus.FAILED if result.exit_code else JobStatus.COMPLETED,
    )
    returned.return_value = TightfitError(result.error) if result.exit_code else result.to_json()
    return returned
