"""A sweep's folder: the record of its command, and a numbered run folder for each job."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from tightfit.engine.spec.errors import ConfigError

from ..config.upgrade import upgraded_arguments
from ..jobs.folder import record, recorded_identity, write_json
from ..jobs.spec import JobSpec
from .rows import read_rows

SWEEP_FILE = "sweep.json"
SEARCH_FILE = "optimization_results.yaml"  # Optuna's plugin writes it
_SWEEP_FILES = (SWEEP_FILE, SEARCH_FILE, "summary.csv", "frontier.png", "report.html")
# Among a script's arguments: an option's name, an address with a login, or a token of Hugging Face's or OpenAI's kind.
_SECRET = re.compile(r"(?i)(token|key|secret|passw(or)?d|credentials?|auth)(?![a-z])|://[^/]*@|\b(hf_|sk-)[\w-]{20}")


def save_command(folder: Path, cwd: str, argv: list[str], script: list[str]) -> None:
    refuse_foreign_files(folder)
    kept = None if any(map(_SECRET.search, script)) else script
    write_json(folder / SWEEP_FILE, {"format": 1, "cwd": cwd, "arguments": argv, "script": kept})


def saved_command(folder: Path) -> tuple[str, list[str], list[str]]:
    """The working directory, the arguments and the script, if any, that started the sweep."""
    try:
        saved = json.loads((folder / SWEEP_FILE).read_text(encoding="utf-8"))
        if saved.get("script", []) is None:
            raise ConfigError(
                "The script's arguments were not stored, since one looks like a secret. Repeat the sweep's command "
                f"with resume={folder}."
            )
        return saved["cwd"], upgraded_arguments(saved["arguments"]), saved.get("script", [])
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"{folder / SWEEP_FILE} cannot be read. Repeat the sweep's command with resume=DIR."
        ) from None


def refuse_foreign_files(folder: Path) -> None:
    """In a folder that is no sweep of ours, a file with one of a sweep's names is someone else's."""
    taken = [name for name in _SWEEP_FILES if (folder / name).exists()]
    marks = {SWEEP_FILE: b'"arguments"', "summary.csv": b",minimum_budget_bytes,"}
    if taken and not any(name in taken and mark in (folder / name).read_bytes() for name, mark in marks.items()):
        raise ConfigError(f"{folder / taken[0]} is not from a sweep, and would be overwritten. Use another folder.")


def place(specs: list[JobSpec], folder: Path) -> list[JobSpec]:
    """A job keeps the number that it had in this folder before; new ones follow the last."""
    numbers = {recorded_identity(row.folder, specs[0].command): row.number for row in read_rows(folder)}
    taken = [int(path.name) for path in folder.iterdir() if path.name.isascii() and path.name.isdigit()]
    new = dict.fromkeys(spec.identity() for spec in specs if spec.identity() not in numbers)
    numbers |= {identity: number for number, identity in enumerate(new, start=max(taken, default=-1) + 1)}
    placed = [replace(spec, folder=folder / str(numbers[spec.identity()]), sweep_folder=folder) for spec in specs]
    links = _links(placed, folder)
    for spec in placed:
        record(spec)
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))
    return placed


def _links(specs: list[JobSpec], folder: Path) -> dict[Path, Path]:
    """``hydra.sweep.subdir`` gives a job's numbered folder a second name."""
    links: dict[Path, Path] = {}
    for spec in specs:
        name = str(spec.hydra["sweep"].get("subdir", spec.folder.name))
        link = Path(os.path.normpath(folder / name))
        if links.get(link, link).resolve() == spec.folder.resolve():
            continue
        first = link.relative_to(folder).parts[:1] if link.is_relative_to(folder) else ()
        is_free = not os.path.lexists(link) and not any(map(link.is_relative_to, links))
        if not first or first[0].isdigit() or first[0] in _SWEEP_FILES or not is_free:
            raise ConfigError(
                f"hydra.sweep.subdir gives job {spec.folder.name} the name `{name}`, which is a number, taken, or "
                "outside the sweep. Give each job its own, as with hydra.sweep.subdir='${hydra.job.override_dirname}'."
            )
        links[link] = spec.folder
    return links
