"""Split the command line into a command, a job file, flags and overrides, given in any order."""

import argparse
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import user_path
from tightfit.engine.spec.words import suggest

from .config.clashes import OF_WEIGHTS
from .config.other_tools import meant_key
from .config.schema import CHECKS

COMMANDS = ("train", "plan", "verify", "bench", "eval", "predict", "export", "run", "report", "list")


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
    weights: str | None = None  # the run that is named, and later its folder of weights
    prompt: str | None = None  # predict's, which is no key: any text must pass as it is
    is_saved_job: bool = False  # `path` is the config of an earlier run, which the user did not name as a file
    script: list[str] = field(default_factory=list)  # run: the words after `--`, which `argv` is without


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See launch --help.")


def parse(argv: list[str]) -> Arguments:
    cut = argv.index("--") if "--" in argv else len(argv)
    flags, unknown = _parser().parse_known_intermixed_args(argv[:cut])
    command = next((word for word in flags.words + unknown if word.lower() in COMMANDS), "train")
    script = argv[cut + 1 :] if command.lower() == "run" else []
    if command.lower() == "run" and not (script or flags.help):
        raise ConfigError("launch run needs `--` and then the script, as in launch run budget=8GiB -- train.py --lr 1.")
    for flag in (word for word in unknown if word.startswith("-")):
        name, equals, _ = flag.lstrip("-").partition("=")
        keys = f" Keys take no dashes: {name}=VALUE." if equals or name in CHECKS else " Remove it."
        if meant := meant_key(name):
            keys = f" Write {meant}."
        hint = suggest(flag, ("--multirun", "--config-dir", "--cfg", "--help"), likeness=0.8) or keys
        raise ConfigError(f"{flag} is not a flag.{hint} See launch --help.")
    words: list[str] = flags.words + unknown + ([] if script else argv[cut + 1 :])
    if command in words:
        words.remove(command)
    command = command.lower()
    prompt = _take_prompt(words, command)
    run = _take_run(words, command) if command in OF_WEIGHTS and not flags.help else None
    paths = [word for word in words if command == "report" or not _is_override(word)]
    if flags.config_name:
        paths.append(flags.config_name.removesuffix(".yaml") + ".yaml")
    if command not in ("report", "list"):
        _check_job_file(paths, words)
    elif len(paths) > 1:
        raise ConfigError(f"launch {command} takes one name, not {len(paths)}. Quote a path that has spaces.")
    return Arguments(
        argv=argv[:cut] if script else argv,
        script=script,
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
        prompt=prompt,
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


def _take_prompt(words: list[str], command: str) -> str | None:
    """Quotes around all of it, as Hydra's values have them, are no part of it."""
    given = [word for word in words if word.lstrip("+").lower().startswith("prompt=")]
    if not given:
        return None
    if command != "predict" or len(given) > 1:
        raise ConfigError('Only launch predict takes a prompt, and only one: launch predict RUN prompt="TEXT".')
    words.remove(given[0])
    text = given[0].partition("=")[2]
    quoted = re.fullmatch(r"""(['"])((?:\\\1|(?!\1).)*)\1""", text, re.DOTALL)
    return quoted[2].replace(f"\\{quoted[1]}", quoted[1]) if quoted else text


def _take_run(words: list[str], command: str) -> str:
    """A folder's name may have an equals sign, as those made from overrides do."""
    names = [word for word in words if not _is_override(word) and not word.lower().endswith((".yaml", ".yml"))]
    run = next(iter([word for word in words if os.path.isdir(word)] or names), None)
    if run is None:
        raise ConfigError(f"launch {command} needs the folder of a run, as in launch {command} outputs/DAY/TIME.")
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
