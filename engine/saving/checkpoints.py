"""Checkpoints on disk: writing one, and finding the last good one.

A checkpoint is a folder ``checkpoints/step-N`` of safetensors files and ``checkpoint.json``, which holds everything
else and each file's checksum. Nothing in it is pickled.

Invariant: an older checkpoint is deleted only after a newer one is whole on the disk, and nothing is deleted that a
checkpoint did not write.
"""

import contextlib
import json
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..distributed.ranks import Ranks
from ..memory.slicing import byte_size
from ..spec.budget import format_bytes
from ..spec.errors import ConfigError
from ..spec.paths import MANIFEST, checkpoint_path, checkpoint_step, checkpoints_of, checkpoints_to_resume
from .staging import DiskFull, staged, writing
from .tensor_file import Managed, Stored, file_checksum, stored_tensors, write_tensors

FORMAT = 2
KEPT = 2
_STATE_FILE = re.compile(r"state-\d{5,}\.safetensors")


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
    with staged(target, ranks, _is_ours) as partial:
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
                manifest = {"format": FORMAT, "crc32": _checksum(content), "content": content}
                (partial / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    if ranks.first:
        prune(folder, step, KEPT)
    return target


def check_room(folder: Path, tensors: list[Tensor], ranks: Ranks) -> None:
    """Writing until the disk is full would also stop the disk tier and metrics.jsonl."""
    needed = ranks.sum([sum(map(byte_size, tensors))])[0]
    with ranks.together(), writing(folder):
        checkpoints = folder / "checkpoints"  # which may be a link to another disk
        if ranks.first and (free := shutil.disk_usage(checkpoints if checkpoints.exists() else folder).free) < needed:
            raise DiskFull(
                f"The disk of {folder} has {format_bytes(free)} free, and a checkpoint and the final weights take "
                f"{format_bytes(needed)}. Free some disk space, or move the run with hydra.run.dir=DIR."
            )


def _is_ours(path: Path) -> bool:
    return path.name == MANIFEST or bool(_STATE_FILE.fullmatch(path.name))


def prune(run: Path, step: int, keep: int) -> None:
    """Keep so many of the checkpoints up to ``step``.

    A folder without our manifest, or behind a link, is someone else's; so is any other file in one of ours.
    """
    kept = 0
    for folder in (path for path in checkpoints_of(run) if checkpoint_step(path) <= step):
        with contextlib.suppress(OSError, Unreadable):
            files = _read_manifest(folder)["files"]
            if (kept := kept + 1) > keep and not folder.is_symlink():
                for name in (*filter(_STATE_FILE.fullmatch, files), MANIFEST):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()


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
    content = _read_manifest(folder)
    tensors: dict[str, Stored] = {}
    for name, expected in content["files"].items():
        _check_file(folder / name, expected)
        tensors |= stored_tensors(folder / name)
    return Checkpoint(folder, content["run"], content["processes"], tensors)


def _read_manifest(folder: Path) -> dict[str, Any]:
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
    return content


def _check_file(path: Path, expected: dict[str, int]) -> None:
    try:
        size = path.stat().st_size
        if size != expected["bytes"]:
            raise Unreadable(f"is torn: {path.name} has {size} of its {expected['bytes']} bytes")
        if file_checksum(path) != expected["crc32"]:
            raise Unreadable(f"is torn: {path.name} does not match its checksum")
    except OSError as error:
        raise Unreadable(f"is torn: {path.name} cannot be read ({error.strerror})") from error
