"""Write a folder so that it appears whole or not at all, from any number of processes."""

import contextlib
import errno
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from ..distributed.ranks import Ranks
from ..spec.errors import TightfitError
from ..spec.paths import flush, rename_flushed


class DiskFull(TightfitError):
    """There is no room for a file."""


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn the system's refusal into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some disk space, or move" if full else "Move"
        raise (DiskFull if full else TightfitError)(
            f"Could not write {what}: {error.strerror or error}. {advice} the run with hydra.run.dir=DIR."
        ) from error


@contextlib.contextmanager
def staged(folder: Path, ranks: Ranks, is_ours: Callable[[Path], bool] = lambda path: True) -> Iterator[Path]:
    """Yield a hidden folder to fill, and give it its name once the block has ended on every process.

    A folder that has the name already is removed only after that. What is in it and not ours moves to the new one.
    """
    partial, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "replaced"))
    try:
        with ranks.together(), writing(folder):
            if ranks.first:
                _end_replacing(replaced, folder, is_ours)  # of a run that was killed halfway
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        yield partial
        with ranks.together(), writing(folder):
            if ranks.first:
                _replace(folder, partial, replaced, is_ours)
    finally:
        if ranks.first:
            shutil.rmtree(partial, ignore_errors=True)  # on a full disk, this makes room for result.json


def _replace(folder: Path, partial: Path, replaced: Path, is_ours: Callable[[Path], bool]) -> None:
    if folder.exists():
        for path in partial.rglob("*"):  # The slow part comes first, while the old folder still has the name.
            flush(path)
        folder.rename(replaced)
    try:
        rename_flushed(partial, folder)
    finally:
        _end_replacing(replaced, folder, is_ours)


def _end_replacing(replaced: Path, folder: Path, is_ours: Callable[[Path], bool]) -> None:
    if not replaced.exists():
        return
    if not folder.exists():
        replaced.rename(folder)
    elif replaced.is_symlink():
        replaced.unlink()
    else:
        for path in [path for path in replaced.iterdir() if not is_ours(path)]:
            path.rename(folder / path.name)
        shutil.rmtree(replaced)
