"""Folders of prepared data in the user's cache, each named after all that it was made from."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from ..spec.errors import ConfigError
from ..spec.paths import cache_folder, rename_flushed
from .files import reading

KEPT_DAYS = 30  # after its last use


def digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(key: object, fill: Callable[[Path], object]) -> Path:
    """The folder for a key of JSON values. Of the processes that ask at once, one fills it and the others wait."""
    with _in_cache() as root:
        folder = root / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _prune(root)
                with scratch() as partial:
                    fill(partial)
                    rename_flushed(partial, folder)
            os.utime(folder)
    return folder


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with _in_cache() as root:
        folder = Path(tempfile.mkdtemp(prefix="partial-", dir=root))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _in_cache() -> Iterator[Path]:
    root = cache_folder() / "tokenized"
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield root
    except OSError as error:
        raise ConfigError(
            f"The data's tokens cannot be written to {root}: {error.strerror or error}. "
            "Free some disk space, or set XDG_CACHE_HOME to another folder."
        ) from None


def _prune(root: Path) -> None:
    for folder in root.iterdir():
        with contextlib.suppress(OSError):  # another process may be pruning too
            if folder.is_dir() and time.time() - folder.stat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(folder)
                folder.with_suffix(".lock").unlink(missing_ok=True)
