"""Write a folder so that it appears whole or not at all, from any number of processes."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..distributed.ranks import Ranks
from ..spec.errors import TightfitError


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn the system's refusal into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some disk space, or move" if full else "Move"
        raise TightfitError(
            f"Could not write {what}: {error.strerror or error}. {advice} the run with hydra.run.dir=DIR."
        ) from error


@contextlib.contextmanager
def staged(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield a hidden folder to fill, and give it its name once the block has ended on every process."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with ranks.together(), writing(folder):
            if ranks.first:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        yield partial
        with ranks.together(), writing(folder):
            if ranks.first:
                _sync(partial)
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
                _sync(folder.parent)
    finally:
        if ranks.first:
            shutil.rmtree(partial, ignore_errors=True)  # on a full disk, this makes room for result.json


def _sync(folder: Path) -> None:
    """Without this, a power cut can keep the rename and lose the files' names."""
    with contextlib.suppress(OSError):  # some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
