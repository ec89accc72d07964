"""The ``launch`` command. This process never imports torch, so help, errors and reports come at once."""

import contextlib
import os
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from tightfit.engine.spec.errors import ConfigError, TightfitError
from tightfit.engine.spec.paths import user_path
from tightfit.engine.spec.result import Result

from .arguments import Arguments, parse
from .config.catalog import Catalog, quote
from .config.overrides import read_overrides
from .config.settings import GROUPS
from .jobs.console import say
from .jobs.folder import claimed, is_first_rank, save_result
from .jobs.run import run_order
from .jobs.signals import catching_signals
from .listing import HELP, list_options, show_config, show_info
from .request import Request, read_request
from .sweeps.sweep import SWEEP_FILE, run_sweep, saved_command


def main(argv: list[str] | None = None) -> int:
    try:
        return _dispatch(parse(sys.argv[1:] if argv is None else argv))
    except TightfitError as error:
        say(f"error: {error}", error=True)
        return error.exit_code
    except OSError as error:
        say(f"error: {error}", error=True)
        return 1
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: Arguments) -> int:
    if arguments.help or arguments.version:
        say(HELP if arguments.help else f"tightfit {version('tightfit')}")
        return 0
    if arguments.command == "report":
        return _report(arguments.path)
    catalog = Catalog(arguments.config_dirs)
    if arguments.command == "list":
        say(list_options(catalog, arguments.path))
        return 0
    resume = _typed_path(arguments, catalog, "resume")
    if resume is not None and (resume / SWEEP_FILE).is_file():
        return _dispatch(_continuing(arguments, resume))
    try:
        if resume is not None and not _names_job(arguments, catalog):
            arguments = _with_saved_job(arguments, resume)
        request = read_request(arguments, catalog)
    except ConfigError as error:
        _record_refusal(arguments, catalog, error)
        raise
    if arguments.info:
        show_info(catalog, request, arguments.info)
    elif arguments.cfg:
        say(show_config(request, arguments.cfg, arguments.package))
    else:
        return run_sweep(request, catalog, arguments.argv) if request.sweep else _run_one(request)
    return 0


def _report(folder: str | None) -> int:
    from .sweeps.report import report  # matplotlib takes a second to import

    if folder is None:
        raise ConfigError("launch report needs the folder of a sweep, as in launch report outputs/DAY/NAME.")
    report(user_path(folder))
    return 0


def _run_one(request: Request) -> int:
    [order] = request.orders
    with catching_signals() as stop:
        if not is_first_rank():
            return run_order(replace(order, folder=request.folder), stop).exit_code
        with claimed(request.folder, request.folder_is_named) as folder:
            return run_order(replace(order, folder=folder), stop).exit_code


def _continuing(arguments: Arguments, folder: Path) -> Arguments:
    """``resume=SWEEP`` repeats the sweep's command in its folder. With -m, the command is the one given now."""
    argv = [word for word in arguments.argv if not _sets(word, "resume")]
    if not arguments.multirun:
        cwd, saved = saved_command(folder)
        if not Path(cwd).is_dir():
            raise ConfigError(f"The sweep was started in {cwd}, which is gone. Repeat its command with resume=DIR.")
        os.chdir(cwd)
        argv = [*saved, *(word for word in argv if word != arguments.path or word not in saved)]
    argv = [word for word in argv if not _sets(word, "hydra.sweep.dir")]
    return parse([*argv, f"hydra.sweep.dir={quote(str(folder))}"])


def _names_job(arguments: Arguments, catalog: Catalog) -> bool:
    """Whether the command has a job file, a model, data, or a preset from a group of the user's own."""
    for setting, *_ in read_overrides(arguments.overrides, catalog.loader):
        key, value = setting.key, setting.value
        if key in ("model", "data") and (not isinstance(value, dict) or "_target_" in value):
            return True
        is_preset = key not in GROUPS and not key.startswith("hydra") and catalog.is_group(key)
        if is_preset or key in ("model._target_", "data._target_"):
            return True
    return arguments.path is not None


def _with_saved_job(arguments: Arguments, resume: Path) -> Arguments:
    """``resume`` is a run's folder, its ``checkpoints``, or one of those."""
    files = (folder / ".hydra" / "config.yaml" for folder in (resume, *resume.parents[:2]))
    saved, overrides = next((str(file) for file in files if file.is_file()), None), arguments.overrides
    if any(_sets(word, "strategy") for word in overrides) and not any(_sets(word, "budget") for word in overrides):
        overrides = [*overrides, "budget=auto"]  # what one strategy fitted in, another may not
    return replace(arguments, path=saved, overrides=overrides) if saved else arguments


def _record_refusal(arguments: Arguments, catalog: Catalog, error: ConfigError) -> None:
    """A script that named the run's folder looks there for result.json. No folder is made up for a typing mistake."""
    with contextlib.suppress(ConfigError, OSError):
        folder = _typed_path(arguments, catalog, "hydra.run.dir")
        if folder and not (arguments.cfg or arguments.multirun or (folder / "result.json").exists()):
            folder.mkdir(parents=True, exist_ok=True)
            save_result(folder, Result(error=str(error), exit_code=error.exit_code))


def _typed_path(arguments: Arguments, catalog: Catalog, key: str) -> Path | None:
    axes = read_overrides([word for word in arguments.overrides if _sets(word, key)], catalog.loader)
    value = axes[0][0].value if axes and len(axes[0]) == 1 else None
    return None if value in (None, "") or "${" in str(value) else user_path(value).absolute()


def _sets(word: str, key: str) -> bool:
    return word.lstrip("+").startswith(f"{key}=")
