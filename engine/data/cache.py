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
from ..spec.text import reading

KEPT_DAYS = 30  # after its last use


def digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(key: object, fill: Callable[[Path], object]) -> Path:
    """The folder for a key of JSON values. Of the processes that ask at once, one fills it and the others wait.

    One that has lost a file, or the end of one, is filled again.
    """
    with _in_cache() as root:
        folder = root / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        sizes = folder.with_suffix(".sizes")  # of its files, when it was filled
        with FileLock(folder.with_suffix(".lock")):
            if not (folder.exists() and sizes.exists() and sizes.read_bytes() == _sizes(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                _prune(root)
                with _scratch() as partial:
                    fill(partial)
                    sizes.write_bytes(_sizes(partial))
                    rename_flushed(partial, folder)
            os.utime(folder)
    return folder


def kept(write: Callable[[Path], object]) -> Path:
    """What ``write`` puts in a folder, in one that is named after those contents."""
    with _scratch() as written:
        write(written)
        key = [(str(file.relative_to(written)), digest(file)) for file in sorted(written.rglob("*")) if file.is_file()]
        return cached(key, lambda folder: shutil.copytree(written, folder, dirs_exist_ok=True))


def _sizes(folder: Path) -> bytes:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return json.dumps({str(file.relative_to(folder)): file.stat().st_size for file in files}).encode()


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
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
                for suffix in (".sizes", ".lock"):
                    folder.with_suffix(suffix).unlink(missing_ok=True)
