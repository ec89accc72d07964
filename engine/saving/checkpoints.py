"""Checkpoints on disk: writing one, and finding the last good one.

A checkpoint is a folder ``checkpoints/step-N`` of safetensors files and ``checkpoint.json``, which holds everything
else and each file's checksum. Nothing in it is pickled.

Invariant: an older checkpoint is deleted only after two newer ones are whole on the disk.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..distributed.ranks import Ranks
from ..spec.errors import ConfigError
from ..spec.paths import MANIFEST, checkpoint_path, checkpoint_step, checkpoints_of, checkpoints_to_resume
from .staging import staged, writing
from .tensor_file import Managed, Stored, file_checksum, stored_tensors, write_tensors

FORMAT = 1
KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: dict[str, Any]  # what all processes share
    processes: list[dict[str, Any]]  # what each had of its own, by rank
    tensors: dict[str, Stored]


class Unreadable(Exception):
    """Says what is wrong with a checkpoint."""


def write_checkpoint(
    folder: Path, step: int, run: dict, own: dict, tensors: Mapping[str, Tensor], managed: Managed, ranks: Ranks
) -> Path:
    """Save the shared values, and every process's own values and tensors, under the run's folder."""
    target = checkpoint_path(folder, step)
    with staged(target, ranks) as partial:
        files = {}
        with ranks.together(), writing(target):
            if tensors:
                path = partial / f"state-{ranks.rank:05}.safetensors"
                checksum = write_tensors(path, tensors, managed)
                files[path.name] = {"bytes": path.stat().st_size, "crc32": checksum}
        parts = ranks.gather((files, own))
        content = {
            "files": {name: entry for written, _ in parts for name, entry in written.items()},
            "run": run,
            "processes": [values for _, values in parts],
        }
        with writing(target):
            if ranks.first:
                _write_manifest(partial / MANIFEST, content)
    if ranks.first:
        for old in [path for path in checkpoints_of(folder) if checkpoint_step(path) <= step][KEPT:]:
            shutil.rmtree(old, ignore_errors=True)
    return target


def _write_manifest(path: Path, content: dict[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, "crc32": _checksum(content), "content": content}, file)
        file.flush()
        os.fsync(file.fileno())


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def find_checkpoint(resume: Path, warn: Callable[[str], None]) -> Checkpoint:
    """The newest good checkpoint of a run's folder, or the one checkpoint that ``resume`` names."""
    faults: list[str] = []
    for folder in checkpoints_to_resume(resume):
        try:
            checkpoint = open_checkpoint(folder)
        except Unreadable as fault:
            faults.append(f"{folder} {fault}.")
        else:
            for skipped in faults:
                warn(f"Checkpoint {skipped} Using {folder.name} instead.")
            return checkpoint
    raise ConfigError(f"resume={resume} has no usable checkpoint. {' '.join(faults)} Drop resume to start over.")


def open_checkpoint(folder: Path) -> Checkpoint:
    """Reads every byte once, so that a damaged checkpoint is known before any of it is loaded."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise Unreadable(
                f"has the newer format {manifest['format']}, and this release reads up to {FORMAT}: upgrade tightfit"
            )
        content = manifest["content"]
        if _checksum(content) != manifest["crc32"]:
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Unreadable(f"is torn: {MANIFEST} is missing or damaged") from error
    tensors: dict[str, Stored] = {}
    for name, expected in content["files"].items():
        _check_file(folder / name, expected)
        tensors |= stored_tensors(folder / name)
    return Checkpoint(folder, content["run"], content["processes"], tensors)


def _check_file(path: Path, expected: dict[str, int]) -> None:
    try:
        size = path.stat().st_size
        if size != expected["bytes"]:
            raise Unreadable(f"is torn: {path.name} has {size} of its {expected['bytes']} bytes")
        if file_checksum(path) != expected["crc32"]:
            raise Unreadable(f"is torn: {path.name} does not match its checksum")
    except OSError as error:
        raise Unreadable(f"is torn: {path.name} cannot be read ({error.strerror})") from error
