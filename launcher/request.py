"""From the arguments to the jobs that they ask for, every one checked before the first starts."""

import copy
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import user_path

from .arguments import Arguments
from .config.catalog import Catalog
from .config.clashes import settle, under_torchrun
from .config.compose import Composed, compose
from .config.job_file import find_job_file, read_job_file
from .config.overrides import expand, read_overrides
from .config.schema import STRATEGY_OF
from .config.settings import Setting, fold, show
from .jobs.order import Order

_SWEPT_IN_FILE = "hydra.sweeper.params."


@dataclass
class Request:
    orders: list[Order]  # their folders are not chosen yet
    hydra: DictConfig
    sweep: bool
    folder: Path
    folder_is_named: bool  # by the user; ours gets a suffix where it is taken


def read_request(arguments: Arguments, catalog: Catalog) -> Request:
    written = read_job_file(find_job_file(arguments.path, catalog.dirs)) if arguments.path else []
    params = [s for s in written if s.key.startswith(_SWEPT_IN_FILE)]
    written = [s for s in written if s not in params]
    axes = read_overrides(arguments.overrides, catalog.loader)
    mode = [s.value for s in (*written, *(axis[0] for axis in axes)) if s.key == "hydra.mode"]
    sweep = arguments.multirun or mode[-1:] == ["MULTIRUN"]
    if sweep and params:
        swept = [f"{s.key.removeprefix(_SWEPT_IN_FILE)}={s.value}" for s in params]
        axes = read_overrides([*swept, *arguments.overrides], catalog.loader)
    _check_axes(axes, sweep)
    jobs = [compose(catalog, written, typed) for typed in expand(axes)]
    _check_each_key_is_used(jobs)
    orders: dict[str, Order] = {}
    for job in jobs:
        settle(job, arguments.command)
        order = _order(job, arguments.command)
        orders.setdefault(order.identity(), order)
    key = "hydra.sweep.dir" if sweep else "hydra.run.dir"
    named = any(s.key == key for s in (*written, *(axis[0] for axis in axes)))
    return Request(list(orders.values()), jobs[0].hydra, sweep, _folder(jobs[0], key), named)


def _check_axes(axes: list[list[Setting]], sweep: bool) -> None:
    if sweep and under_torchrun():
        raise ConfigError("A sweep cannot run under torchrun. Use nproc, or hydra/launcher=submitit_slurm.")
    for axis in axes:
        key, values = axis[0].key, ",".join(show(setting.value) for setting in axis[:5])
        if len(axis) > 1 and not sweep:
            raise ConfigError(
                f"{key}={values} gives several values. Add -m to sweep over them; write a list as [a,b], "
                f"and text with a comma as \"{key}='a,b'\"."
            )
        if len(axis) > 1 and (key.startswith("hydra") or key in ("fail_fast", "baseline")):
            raise ConfigError(f"{key} holds for the whole sweep. Give it one value.")


def _check_each_key_is_used(jobs: list[Composed]) -> None:
    """In a sweep a key applies to the jobs that read it, but one that no job reads is a mistake."""
    # Any strategy takes `stages: null`, as a saved job has it.
    used = {fold(s.key) for job in jobs for s in job.applied if s.value is not None or s.key not in STRATEGY_OF}
    for job in jobs:
        for setting, error in job.unused:
            if fold(setting.key) not in used:
                raise error


def _order(job: Composed, command: str) -> Order:
    overrides = {setting.key: show(setting.value) for setting in job.applied if not setting.origin}
    return Order(command, job.choices["model"], job.config, overrides, _environment(job.hydra), _has_default_data(job))


def _has_default_data(job: Composed) -> bool:
    is_own_model = not job.config["model"]["_target_"].startswith("tightfit.")
    return is_own_model and job.choices["data"] == "pydoc" and all(s.group != "data" for s in job.applied)


def _environment(hydra: DictConfig) -> dict[str, str]:
    return {name: str(value) for name, value in hydra.hydra.job.env_set.items()}


def _folder(job: Composed, key: str) -> Path:
    """The folder's name can interpolate any key, as in ``hydra.run.dir=runs/${strategy.name}``."""
    whole = OmegaConf.create({**job.config, "hydra": OmegaConf.to_container(job.hydra.hydra)})
    try:
        HydraConfig.instance().set_config(copy.deepcopy(job.hydra))
        return user_path(OmegaConf.select(whole, key)).absolute()
    except OmegaConfBaseException as error:
        raise ConfigError(f"{key}: {str(error).splitlines()[0]}.") from None
