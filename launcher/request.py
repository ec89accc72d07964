"""From the arguments to the jobs that they ask for, every one checked before the first starts."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import AUTO, RUN_FOLDER
from tightfit.engine.spec.words import fold, show

from .arguments import Arguments
from .config.assumed import ASSUMED, assumed_settings
from .config.catalog import Catalog
from .config.clashes import settle, under_torchrun
from .config.compose import Composed, compose, compose_options
from .config.hydra_settings import Place, folder_key, is_plugin, resolved_folder, resolved_node
from .config.interpolation import escaped
from .config.job_file import find_job_file, read_job_file
from .config.overrides import Axis, expand, read_overrides
from .config.schema import CUT_KEYS
from .config.script_keys import check_script_keys
from .config.settings import Setting, flatten, is_under
from .jobs.folder import recorded_cwd
from .jobs.script import command_of
from .jobs.spec import JobSpec

_SWEPT = "hydra.sweeper.params."
_OF_WHOLE_SWEEP = ("fail_fast", "baseline", "objective")
_PATH_KEYS = ("model.name", "model.tokenizer", *(f"data.{key}" for key in ("tokenizer", "path", "val_path", "root")))
_RUN_IDS = {"wandb": "WANDB_RUN_ID", "mlflow": "MLFLOW_RUN_ID"}


@dataclass(frozen=True)
class Space:
    """The jobs that a command's settings allow."""

    catalog: Catalog
    arguments: Arguments
    written: list[Setting]  # in the job file
    axes: list[Axis]

    def job(self, typed: list[Setting], number: int | None) -> Composed:
        place = Place(number, Path(self.arguments.path or "config").stem)
        job = compose(self.catalog, self.written, typed, place)
        assumed = assumed_settings(job, self.arguments.command)
        return compose(self.catalog, [*assumed, *self.written], typed, place) if assumed else job

    def spec(self, job: Composed) -> JobSpec:
        if self.arguments.script:
            check_script_keys(job.applied, job.config, job.hydra_node)
        settle(job, self.arguments.command)
        overrides = {setting.key: show(setting.value) for setting in job.applied if not setting.origin}
        hydra = resolved_node(job.hydra_node, job.config, job.hydra)
        name, weights = job.choices["model"], self.arguments.weights
        spec = JobSpec(
            self.arguments.command, name, job.config, overrides, hydra, _has_default_data(job), weights, job.templates
        )
        assumed = " ".join(sorted(str(s) for s in job.applied if s.origin == ASSUMED))
        return replace(spec, assumed=assumed, script=self.arguments.script, prompt=self.arguments.prompt)

    def trial(self, chosen: list[str], number: int) -> JobSpec:
        """The job with the values that a sweeper plugin chose."""
        fixed = [axis.argument for axis in self.axes if not axis.is_swept]
        [typed] = expand(read_overrides([*fixed, *chosen], self.catalog.loader))
        return self.spec(self.job(typed, number))


@dataclass
class Request:
    specs: list[JobSpec]  # their folders are not chosen yet; of a search, only examples
    space: Space
    hydra: DictConfig
    sweep: bool
    folder: Path
    folder_is_named: bool  # by the user; ours gets a suffix where it is taken

    @property
    def is_search(self) -> bool:
        return is_plugin(self.specs[0].hydra.get("sweeper"))


def read_request(arguments: Arguments, catalog: Catalog) -> Request:
    if arguments.script:
        command_of(arguments.script)
    written = _written(arguments, catalog)
    axes = read_overrides(arguments.overrides, catalog.loader)
    typed_keys = [axis.key for axis in axes]
    params = [s for s in (*written, *_firsts(axes)) if s.key.startswith(_SWEPT)]
    written = [setting for setting in written if setting not in params]
    axes = [axis for axis in axes if not axis.key.startswith(_SWEPT) or axis.is_swept]
    hydra = compose_options(catalog, written, _firsts(axes))[0].hydra.hydra
    sweep = arguments.multirun or getattr(hydra.mode, "name", None) == "MULTIRUN"
    search = sweep and is_plugin(hydra.sweeper)
    if sweep:
        swept = _swept_arguments(hydra, params)
        axes = read_overrides([*swept, *(axis.argument for axis in axes)], catalog.loader)
    _check_axes(axes, sweep, search)
    space = Space(catalog, arguments, written, axes)
    combinations = _examples(axes, catalog) if search else expand(axes)
    jobs = [space.job(typed, number if sweep else None) for number, typed in enumerate(combinations)]
    _check_each_key_is_used(jobs)
    specs: dict[str, JobSpec] = {}
    for spec in map(space.spec, jobs):
        specs.setdefault(spec.identity(), spec)
    first = jobs[0]
    key = folder_key(first.hydra_node)
    is_given = any(setting.key == f"hydra.{key}.dir" for setting in (*written, *_firsts(axes)))
    named = is_given or "${now:" not in first.hydra_node[key]["dir"]
    folder = resolved_folder(first.hydra_node, first.config)
    _check_mode(typed_keys, sweep, named)
    request = Request(list(specs.values()), space, first.hydra, sweep, folder, named)
    _check_sweep(request.specs) if sweep else _check_single_run(request)
    return request


def _written(arguments: Arguments, catalog: Catalog) -> list[Setting]:
    """The job file's settings, less those that are not meant for this command."""
    written = read_job_file(find_job_file(arguments.path, catalog.dirs)) if arguments.path else []
    dropped = ["nproc", "stages"] if arguments.is_saved_job and under_torchrun() else []
    if arguments.command != "train" and any(s.key == "resume" and show(s.value).lower() == AUTO for s in written):
        dropped.append("hydra.run.dir")  # it holds the training that the file's next launch continues
    if arguments.path and arguments.weights and arguments.is_saved_job:
        cwd = recorded_cwd(Path(arguments.path).parents[1])
        written = [_from(cwd, setting) if setting.key in _PATH_KEYS else setting for setting in written]
    return [setting for setting in written if setting.key not in dropped]


def _from(cwd: Path, setting: Setting) -> Setting:
    """A relative path means what it did where the run was launched, for as long as that is there."""
    path = cwd.absolute() / str(setting.value)
    is_elsewhere = isinstance(setting.value, str) and cwd.absolute() != Path.cwd()
    return replace(setting, value=escaped(str(path))) if is_elsewhere and os.path.exists(path) else setting


def _firsts(axes: list[Axis]) -> list[Setting]:
    return [axis.values[0] for axis in axes]


def _swept_arguments(hydra: DictConfig, params: list[Setting]) -> list[str]:
    """``hydra.sweeper.params``, from a preset and then from the job file."""
    preset: dict = OmegaConf.to_container(hydra.sweeper).get("params") or {}  # type: ignore[union-attr]
    arguments = [f"{key}={show(value)}" for key, value in flatten(preset).items() if not isinstance(value, dict)]
    return arguments + [f"{s.prefix * bool(s.origin)}{s.key.removeprefix(_SWEPT)}={show(s.value)}" for s in params]


def _examples(axes: list[Axis], catalog: Catalog) -> list[list[Setting]]:
    """Enough of a search's jobs to find a misspelt key: one with each option."""
    firsts = _firsts(axes)
    options = [setting for axis in axes if catalog.is_group(axis.key) for setting in axis.values[1:]]
    return [firsts, *([option if s.key == option.key else s for s in firsts] for option in options)]


def _check_axes(axes: list[Axis], sweep: bool, search: bool) -> None:
    if sweep and under_torchrun():
        raise ConfigError("A sweep cannot run under torchrun. Use nproc, or hydra/launcher=submitit_slurm.")
    for axis in axes:
        key, values = axis.key, ",".join(show(setting.value) for setting in axis.values[:5])
        if axis.is_interval and not search:
            raise ConfigError(
                f"{axis.argument} has no list of values. Use a,b,c or range(start,stop,step), or let Optuna choose "
                "them with -m hydra/sweeper=optuna."
            )
        if axis.is_swept and not sweep:
            raise ConfigError(
                f"{key}={values} gives several values. Add -m to sweep over them; write a list as [a,b], "
                f"and text with a comma as \"{key}='a,b'\"."
            )
        if axis.is_swept and (key.startswith("hydra") or key in _OF_WHOLE_SWEEP):
            raise ConfigError(f"{key} holds for the whole sweep. Give it one value.")
        if key in ("hydra/launcher", "hydra/sweeper") and not sweep and axis.values[0].value != "basic":
            raise ConfigError(f"{axis.argument} serves sweeps only. Add -m, also for a single job.")
        if key == "objective" and not search and axis.values[0].value is not None:
            raise ConfigError("Only a search reads objective. Remove it, or add -m hydra/sweeper=optuna.")


def _check_mode(typed_keys: list[str], sweep: bool, folder_is_named: bool) -> None:
    """A script may name both folders, to serve a run and a sweep alike."""
    for key in typed_keys:
        if key == "hydra.run.dir" and sweep and not folder_is_named:
            raise ConfigError("A sweep ignores hydra.run.dir. Name its folder with hydra.sweep.dir.")
        if key == "hydra.sweep.dir" and not sweep and not folder_is_named:
            raise ConfigError("A single run ignores hydra.sweep.dir. Name its folder with hydra.run.dir, or add -m.")
        if is_under(key, ("hydra.sweep.subdir", "hydra.sweeper")) and not sweep:
            raise ConfigError(f"{key} serves sweeps only. Add -m, or remove it.")


def _check_each_key_is_used(jobs: list[Composed]) -> None:
    """In a sweep a key applies to the jobs that read it, but one that no job reads is a mistake."""
    # Any strategy takes `stages: null`, as a saved job has it.
    used = {fold(s.key) for job in jobs for s in job.applied if s.value is not None or s.key not in CUT_KEYS}
    for job in jobs:
        for setting, error in job.unused:
            if fold(setting.key) not in used:
                raise error


def _check_sweep(specs: list[JobSpec]) -> None:
    for key in ("callbacks", "hydra_logging"):
        if any(spec.hydra.get(key) != specs[0].hydra.get(key) for spec in specs):
            raise ConfigError(f"hydra.{key} is set up once for the whole sweep, so it cannot follow a swept key.")
    for spec in specs:
        variable = _RUN_IDS.get(spec.config["logger"], "")
        if os.environ.get(variable) and variable not in spec.environment:
            raise ConfigError(f"{variable} is set, so every job of the sweep would log to one run. Unset it.")


def _check_single_run(request: Request) -> None:
    spec = request.specs[0]
    needs_folder = spec.hydra["job"]["chdir"] or RUN_FOLDER in str((spec.config, spec.environment))
    if under_torchrun() and needs_folder and not request.folder_is_named:
        raise ConfigError("Each of torchrun's processes would make up another folder. Name one with hydra.run.dir.")
    if spec.weights is not None and Path(spec.weights).resolve().parent == request.folder.resolve():
        raise ConfigError(
            f"launch {spec.command} writes a run of its own, and {request.folder} is taken. Name another folder."
        )


def _has_default_data(job: Composed) -> bool:
    is_own_model = not job.config["model"]["_target_"].startswith("tightfit.")
    return is_own_model and job.choices["data"] == "pydoc" and all(s.group != "data" for s in job.applied)
