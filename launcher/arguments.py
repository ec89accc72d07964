"""Split the command line into a command, a job file, flags and overrides, given in any order."""

import argparse
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import user_path
from tightfit.engine.spec.words import suggest

from .config.schema import CHECKS

COMMANDS = ("train", "plan", "verify", "bench", "eval", "report", "list")


@dataclass
class Arguments:
    argv: list[str]
    command: str
    path: str | None  # the job file, report's folder or list's group
    overrides: list[str]
    multirun: bool
    config_dirs: list[Path]
    cfg: str | None
    package: str | None
    info: str | None
    help: bool
    version: bool
    weights: str | None = None  # eval: the run that is named, and later its folder of weights
    is_saved_job: bool = False  # `path` is the config of an earlier run, which the user did not name as a file


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See launch --help.")


def parse(argv: list[str]) -> Arguments:
    parser = _parser()
    flags, unknown = parser.parse_known_intermixed_args(argv)
    for flag in (word for word in unknown if word.startswith("-")):
        name, equals, _ = flag.lstrip("-").partition("=")
        keys = f" Keys take no dashes: {name}=VALUE." if equals or name in CHECKS else " Remove it."
        hint = suggest(flag, ("--multirun", "--config-dir", "--cfg", "--help"), likeness=0.8) or keys
        raise ConfigError(f"{flag} is not a flag.{hint} See launch --help.")
    words: list[str] = flags.words + unknown
    command = next((word for word in words if word.lower() in COMMANDS), None)
    if command is not None:
        words.remove(command)
    command = (command or "train").lower()
    run = _take_run(words) if command == "eval" and not flags.help else None
    paths = [word for word in words if command == "report" or not _is_override(word)]
    if flags.config_name:
        paths.append(flags.config_name.removesuffix(".yaml") + ".yaml")
    if command not in ("report", "list"):
        _check_job_file(paths, words)
    elif len(paths) > 1:
        raise ConfigError(f"launch {command} takes one name, not {len(paths)}. Quote a path that has spaces.")
    return Arguments(
        argv=argv,
        command=command,
        path=paths[0] if paths else None,
        overrides=[word for word in words if word not in paths],
        multirun=flags.multirun,
        config_dirs=[user_path(folder) for folder in flags.config_dir],
        cfg=flags.cfg,
        package=flags.package,
        info=flags.info,
        help=flags.help,
        version=flags.version,
        weights=run,
    )


def _parser() -> _Parser:
    parser = _Parser(prog="launch", add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--help", "-h", "--hydra-help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", action="append", default=[])
    parser.add_argument("--config-name", "-cn")  # a job file in the config folder
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
    return parser


def _take_run(words: list[str]) -> str:
    """A folder's name may have an equals sign, as those made from overrides do."""
    names = [word for word in words if not _is_override(word) and not word.lower().endswith((".yaml", ".yml"))]
    run = next(iter([word for word in words if os.path.isdir(word)] or names), None)
    if run is None:
        raise ConfigError("launch eval needs the folder of a run, as in launch eval outputs/DAY/TIME.")
    words.remove(run)
    return run


def _is_override(word: str) -> bool:
    if word.lower().endswith((".yaml", ".yml")) and Path(word).exists():
        return False
    return "=" in word or re.fullmatch(r"~[\w.]+", word) is not None


def _check_job_file(paths: list[str], words: list[str]) -> None:
    for word in paths:
        if word.lower().endswith((".yaml", ".yml")) or (Path(word).exists() and not Path(word).is_dir()):
            continue
        before = words[words.index(word) - 1] if words.index(word) else ""
        if "=" in before:
            fix = f" If it belongs to {before}, leave out the space or quote the value."
        else:
            fix = suggest(word, COMMANDS) or " See launch --help."
        raise ConfigError(f"`{word}` is not a command, a job file or key=value.{fix}")
    if len(paths) > 1:
        raise ConfigError(f"There are {len(paths)} job files: {', '.join(paths)}. Give one.")
