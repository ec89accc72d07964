"""The ``launch`` command. This process never imports torch, so help, errors and reports come at once."""

import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from omegaconf import OmegaConf

from tightfit.engine.errors import ConfigError, TightfitError

from .arguments import Arguments, parse
from .config.catalog import Catalog
from .config.compose import flatten
from .config.settings import suggest
from .jobs.console import say
from .jobs.folder import claimed, is_first_rank, to_yaml
from .jobs.run import run_order
from .jobs.signals import catching_signals
from .listing import HELP, list_options
from .request import Request, read_request


def main(argv: list[str] | None = None) -> int:
    try:
        return _dispatch(parse(sys.argv[1:] if argv is None else argv))
    except TightfitError as error:
        say(f"error: {error}", error=True)
        return error.exit_code
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: Arguments) -> int:
    if arguments.help or arguments.version:
        say(HELP if arguments.help else f"tightfit {version('tightfit')}")
        return 0
    catalog = Catalog(arguments.config_dirs, arguments.config_name)
    if arguments.command == "list":
        say(list_options(catalog, arguments.path))
        return 0
    request = read_request(arguments, catalog)
    if arguments.cfg:
        say(_show_config(request, arguments))
        return 0
    return _run_one(request)


def _run_one(request: Request) -> int:
    [order] = request.orders
    with catching_signals() as stop:
        if not is_first_rank():
            return run_order(replace(order, folder=request.folder), stop).exit_code
        with claimed(request.folder, request.folder_is_named) as folder:
            return run_order(replace(order, folder=folder), stop).exit_code


def _show_config(request: Request, arguments: Arguments) -> str:
    hydra = {} if arguments.cfg == "job" else {"hydra": OmegaConf.to_container(request.hydra.hydra)}
    configs = [hydra] if arguments.cfg == "hydra" else [hydra | order.config for order in request.orders]
    if arguments.package:
        keys = flatten(configs[0])
        if arguments.package not in keys:
            raise ConfigError(f"--package {arguments.package} is not a key.{suggest(arguments.package, keys)}")
        configs = [flatten(config).get(arguments.package) for config in configs]
    return "---\n".join(to_yaml(config).removesuffix("...\n") for config in configs).rstrip()
