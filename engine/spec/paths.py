"""Where things are on disk. The launcher asks too, so nothing here imports torch."""

import errno
import os
import re
from pathlib import Path
from types import ModuleType

from .errors import ConfigError

MANIFEST = "checkpoint.json"
AUTO = "auto"  # as `resume`: the run's own folder
# These stay in a checked config until the job starts, so that it is the same job in whichever folder it runs.
RUN_FOLDER, SWEEP_FOLDER = "${hydra:runtime.output_dir}", "${hydra:sweep.dir}"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_CHECKPOINT = re.compile(r"step-(\d+)")


def user_path(text: object) -> Path:
    """A path as a user typed it. Unlike ``Path.expanduser``, this leaves a ``~name`` that is no user as it is."""
    return Path(os.path.expanduser(str(text)))


def cache_folder() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tightfit"


def is_library_file(path: str) -> bool:
    """Whether the file came with Python or with an installed package."""
    return path.startswith(_STANDARD_LIBRARY) or re.search(r"[/\\](site|dist)-packages[/\\]", path) is not None


def is_users_module(module: ModuleType | None) -> bool:
    # Not getattr, which would make a lazy module import what it stands for.
    own = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file, package = own.get("__file__"), str(own.get("__package__"))
    return isinstance(file, str) and not is_library_file(file) and not package.startswith("tightfit.")


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, data: bytes) -> None:
    """In one step, so that neither a reader nor a power cut ever finds half of the file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        rename_flushed(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def rename_flushed(partial: Path, path: Path) -> None:
    """Give a finished file or folder its name. Unflushed, the name can reach the disk before the contents do."""
    for each in (*partial.rglob("*"), partial) if partial.is_dir() else (partial,):
        flush(each)
    partial.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Wait until the disk has a file's contents, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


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
        f"resume={resume} holds no checkpoint. A run leaves none before its first step, or with save_every=null."
    )


def _newest_first(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("step-*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(found, key=checkpoint_step, reverse=True)
