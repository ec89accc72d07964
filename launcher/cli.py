"""The ``launch`` command. This process never imports torch, so help, errors and reports come at once."""

import contextlib
import sys
from dataclasses import replace
from importlib.metadata import version

from tightfit.engine.spec.errors import ConfigError, TightfitError
from tightfit.engine.spec.paths import AUTO, user_path
from tightfit.engine.spec.result import Result

from .arguments import Arguments, parse
from .config.catalog import Catalog
from .jobs.callbacks import Hooks
from .jobs.console import say
from .jobs.folder import claimed, is_first_rank, refuse_foreign_files, save_result
from .jobs.run import run_spec
from .jobs.signals import catching_signals
from .listing import HELP, list_options, show_config, show_info
from .request import Request, read_request
from .saved_runs import resumed_sweep, typed_path, with_saved_job
from .sweeps.sweep import run_sweep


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
    if again := resumed_sweep(arguments, catalog):
        return _dispatch(again)
    try:
        arguments = with_saved_job(arguments, catalog)
        request = read_request(arguments, catalog)
    except ConfigError as error:
        _record_refusal(arguments, catalog, error)
        raise
    if arguments.info:
        say(show_info(catalog, request, arguments.info))
    elif arguments.cfg:
        say(show_config(request, arguments.cfg, arguments.package))
    else:
        _warn_of_dated_folder(request)
        return run_sweep(request, catalog, arguments.argv) if request.sweep else _run_one(request)
    return 0


def _warn_of_dated_folder(request: Request) -> None:
    if request.specs[0].config["resume"] == AUTO and not request.folder_is_named and is_first_rank():
        key = "hydra.sweep.dir" if request.sweep else "hydra.run.dir"
        say(f"warning: resume=auto finds nothing in a new dated folder. Name one with {key}.", error=True)


def _report(folder: str | None) -> int:
    from .sweeps.report import report  # matplotlib takes a second to import

    if folder is None:
        raise ConfigError("launch report needs the folder of a sweep, as in launch report outputs/DAY/NAME.")
    report(user_path(folder))
    return 0


def _run_one(request: Request) -> int:
    [spec] = request.specs
    with catching_signals() as stop:
        if not is_first_rank():
            return run_spec(replace(spec, folder=request.folder), stop, None).exit_code
        with claimed(request.folder, request.folder_is_named) as folder:
            spec = replace(spec, folder=folder)
            return run_spec(spec, stop, Hooks(spec)).exit_code


def _record_refusal(arguments: Arguments, catalog: Catalog, error: ConfigError) -> None:
    """A script that named the run's folder looks there for result.json. No folder is made up for a typing mistake."""
    with contextlib.suppress(ConfigError, OSError):
        folder = typed_path(arguments, catalog, "hydra.run.dir")
        if folder and not (arguments.cfg or arguments.multirun or (folder / "result.json").exists()):
            refuse_foreign_files(folder)
            folder.mkdir(parents=True, exist_ok=True)
            save_result(folder, Result(error=str(error), exit_code=error.exit_code))
