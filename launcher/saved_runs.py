"""Turn a command that names an earlier run or sweep into one that names its job."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import AUTO, user_path

from .arguments import Arguments, parse
from .config.catalog import Catalog, quote
from .config.overrides import read_overrides
from .config.settings import GROUPS
from .jobs.folder import is_export, is_recorded
from .request import read_request
from .sweeps.folder import SWEEP_FILE, saved_command


def resumed_sweep(arguments: Arguments, catalog: Catalog) -> Arguments | None:
    """``resume=SWEEP`` repeats the sweep's command in its folder. With -m, the command is the one given now."""
    folder = typed_path(arguments, catalog, "resume")
    if folder is None or _resumes_itself(arguments) or not (folder / SWEEP_FILE).is_file():
        return None
    argv, script = [word for word in arguments.argv if not _sets(word, "resume")], arguments.script
    if not arguments.multirun:
        cwd, saved, script = saved_command(folder)
        if not Path(cwd).is_dir():
            raise ConfigError(f"The sweep was started in {cwd}, which is gone. Repeat its command with resume=DIR.")
        os.chdir(cwd)
        argv = [*saved, *(word for word in argv if word != arguments.path or word not in saved)]
    argv = [word for word in argv if not _sets(word, "hydra.sweep.dir")]
    return parse([*argv, f"hydra.sweep.dir={quote(str(folder))}", *(["--", *script] if script else [])])


def with_saved_job(arguments: Arguments, catalog: Catalog) -> Arguments:
    if arguments.command == "predict":
        return _using_weights(_with_inputs(arguments))
    if arguments.command in ("eval", "export"):
        return _using_weights(arguments)
    resume = typed_path(arguments, catalog, "hydra.run.dir" if _resumes_itself(arguments) else "resume")
    if resume is None or arguments.script or _names_job(arguments, catalog):
        return arguments
    if _resumes_itself(arguments):
        is_ours = (resume / ".hydra" / "job.json").is_file()  # not another Hydra program's
        folders = [resume] if is_ours and not _is_whole_job(arguments, catalog, resume) else []
    else:
        folders = [resume, *resume.parents[:2]]  # it is a run's folder, its `checkpoints`, or one of those
    saved = next((file for file in map(_job_file, folders) if file.is_file()), None)
    return _on_top_of(saved, arguments) if saved else arguments


def typed_path(arguments: Arguments, catalog: Catalog, key: str) -> Path | None:
    axes = read_overrides([word for word in arguments.overrides if _sets(word, key)], catalog.loader)
    setting = axes[0].values[0] if axes and not axes[0].is_swept else None
    if setting is None or setting.value in (None, "") or "${" in str(setting.value):
        return None
    return user_path(setting.value).absolute()


def _with_inputs(arguments: Arguments) -> Arguments:
    """Any data option takes ``data.path`` to predict for, also one that trains on ``data.root``."""
    has_rows = any(_sets(word, key) for word in arguments.overrides for key in ("data.path", "data.root"))
    if has_rows == (arguments.prompt is not None):
        raise ConfigError('launch predict needs either data.path=FILE or prompt="TEXT". Give one of them.')
    overrides = [f"++{word.lstrip('+')}" if _sets(word, "data.path") else word for word in arguments.overrides]
    return replace(arguments, overrides=overrides)


def _using_weights(arguments: Arguments) -> Arguments:
    """RUN is a run's folder, or its ``weights`` or ``best``. To put a run to use is to take its best."""
    named, launch = user_path(arguments.weights).absolute(), f"launch {arguments.command}"
    if (named / SWEEP_FILE).is_file():
        raise ConfigError(f"{named} is a sweep. Name one of its jobs, as in {launch} {named / '0'}.")
    is_run = _job_file(named).is_file() or (named / "weights").is_dir()
    takes_best = arguments.command != "eval" and (named / "best").is_dir()
    weights = named / ("best" if takes_best else "weights") if is_run else named
    if not named.is_dir():
        raise ConfigError(f"{named} is not a folder. Give {launch} the folder of a run.")
    if not any(weights.glob("*.safetensors")):
        best = f", or score its best ones with launch eval {named / 'best'}" if (named / "best").is_dir() else ""
        raise ConfigError(f"{named} holds no saved weights. Name a run that trained to its end{best}.")
    arguments = replace(arguments, weights=str(weights))
    if is_export(weights.parent):  # Its job still names the adapter, and the CPU on which that was merged.
        if arguments.command == "export":
            raise ConfigError(f"{weights} is an export already. Use it as it is, or export the run that it came from.")
        arguments = replace(arguments, overrides=["adapter=none", "device=auto", *arguments.overrides])
    if arguments.path is not None:
        return arguments
    if not _job_file(weights.parent).is_file():
        raise ConfigError(f"{weights.parent} has no .hydra/config.yaml. Name its job too: {launch} RUN JOB.yaml.")
    return _on_top_of(_job_file(weights.parent), arguments)


def _on_top_of(saved: Path, arguments: Arguments) -> Arguments:
    overrides = arguments.overrides
    if any(_sets(word, "strategy") for word in overrides) and not any(_sets(word, "budget") for word in overrides):
        overrides = [*overrides, "budget=auto"]  # what one strategy fitted in, another may not
    return replace(arguments, path=str(saved), overrides=overrides, is_saved_job=True)


def _is_whole_job(arguments: Arguments, catalog: Catalog, folder: Path) -> bool:
    """Whether this very command started the folder's job. Its keys may not apply twice, as ``~KEY`` does not."""
    with contextlib.suppress(ConfigError):
        return is_recorded(replace(read_request(arguments, catalog).specs[0], folder=folder))
    return False


def _names_job(arguments: Arguments, catalog: Catalog) -> bool:
    """Whether the command has a job file, a model, data, or a preset from a group of the user's own."""
    for axis in read_overrides(arguments.overrides, catalog.loader):
        key, value = axis.key, axis.values[0].value
        if key in ("model", "data") and (not isinstance(value, dict) or "_target_" in value):
            return True
        is_preset = key not in GROUPS and not key.startswith("hydra") and catalog.is_group(key)
        if is_preset or key in ("model._target_", "data._target_"):
            return True
    return arguments.path is not None


def _resumes_itself(arguments: Arguments) -> bool:
    values = [word.partition("=")[2] for word in arguments.overrides if _sets(word, "resume")]
    return bool(values) and values[-1].strip("'\"").lower() == AUTO


def _job_file(run: Path) -> Path:
    return run / ".hydra" / "config.yaml"


def _sets(word: str, key: str) -> bool:
    return word.lstrip("+").startswith(f"{key}=")
