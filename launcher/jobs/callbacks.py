"""Call Hydra's callbacks, with the config and the job's outcome in the forms that Hydra gives them."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from hydra._internal.callbacks import Callbacks
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log, env_override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from tightfit.engine.spec.errors import ConfigError, TightfitError
from tightfit.engine.spec.result import Result

from ..config.interpolation import escaped
from .order import Order


def hydra_config(order: Order) -> DictConfig:
    """The job's keys and its ``hydra`` node, which also becomes what ``HydraConfig.get()`` returns."""
    order = order.bound()
    config = OmegaConf.create(escaped(order.config))
    config.hydra = OmegaConf.merge(OmegaConf.structured(HydraConf), escaped(order.hydra))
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

    def __init__(self, order: Order) -> None:
        self._first = order
        self._callbacks: Callbacks | None = None
        try:
            if "hydra_logging" in order.hydra:
                settings = hydra_config(order).hydra
                configure_log(settings.hydra_logging, settings.verbose)
            if order.hydra.get("callbacks"):
                with importing_from_cwd():
                    self._callbacks = Callbacks(hydra_config(order))
        except (HydraException, ValueError, TypeError) as error:
            key = "callbacks" if order.hydra.get("callbacks") else "hydra_logging"
            reason = " ".join(str(error).splitlines()[:2])
            raise ConfigError(f"hydra.{key} cannot be set up: {reason}") from None

    @classmethod
    def of_sweep(cls, order: Order, folder: Path) -> "Hooks":
        return cls(replace(order, folder=folder, sweep_folder=folder))

    @contextlib.contextmanager
    def around_sweep(self) -> Iterator[None]:
        if self._callbacks is None:
            yield
            return
        self._callbacks.on_multirun_start(hydra_config(self._first), config_name=self._config_name)
        try:
            yield
        finally:
            self._callbacks.on_multirun_end(hydra_config(self._first), config_name=self._config_name)

    def around_job(self, order: Order, run: Callable[[], Result]) -> Result:
        if self._callbacks is None:
            return run()
        config = hydra_config(order)
        if order.sweep_folder is None:
            self._callbacks.on_run_start(config, config_name=self._config_name)
        with env_override(order.bound().environment):
            self._callbacks.on_job_start(config, task_function=lambda _: run())
        result = run()
        returned = _job_return(order, config, result)
        self._callbacks.on_job_end(config, job_return=returned)
        if order.sweep_folder is None:
            self._callbacks.on_run_end(config, config_name=self._config_name, job_return=returned)
        return result

    @property
    def _config_name(self) -> str:
        return self._first.hydra["job"]["config_name"]


def _job_return(order: Order, config: DictConfig, result: Result) -> JobReturn:
    returned = JobReturn(
        overrides=order.hydra["overrides"]["task"],
        cfg=OmegaConf.masked_copy(config, list(order.config)),
        hydra_cfg=cast(DictConfig, HydraConfig.instance().cfg),
        working_dir=str(order.folder) if order.hydra["job"]["chdir"] else order.cwd,
        task_name=order.hydra["job"]["name"],
        status=JobStatus.FAILED if result.exit_code else JobStatus.COMPLETED,
    )
    returned.return_value = TightfitError(result.error) if result.exit_code else result.to_json()
    return returned
