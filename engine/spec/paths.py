"""Where things are on disk. The launcher asks too, so nothing here imports torch."""

import os
import re
from pathlib import Path

from .errors import ConfigError

MANIFEST = "checkpoint.json"
_CHECKPOINT = re.compile(r"step-(\d+)")


def user_path(text: object) -> Path:
    """A path as a user typed it. Unlike ``Path.expanduser``, this leaves a ``~name`` that is no user as it is."""
    return Path(os.path.expanduser(str(text)))


def cache_folder() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tightfit"


def replace_text(path: Path, text: str) -> None:
    """In one step, so that a reader never sees half of the file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}"


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def checkpoints_of(run: Path) -> list[Path]:
    """Newest first, whole or not."""
    return _newest_first(run / "checkpoints")


def checkpoints_to_resume(resume: Path) -> list[Path]:
    """``resume`` names a run's folder, its folder of checkpoints, or one checkpoint."""
    if not resume.is_dir():
        raise ConfigError(f"resume={resume} is not a folder. Give the folder of the run to continue.")
    if (resume / MANIFEST).exists() or _CHECKPOINT.fullmatch(resume.name):
        return [resume]
    if found := checkpoints_of(resume) or _newest_first(resume):
        return found
    raise ConfigError(
        f"resume={resume} holds no checkpoint. A run leaves one when it is interrupted, or with save_every=N."
    )


def _newest_first(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("step-*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(found, key=checkpoint_step, reverse=True)
