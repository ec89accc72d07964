"""The file behind the disk tier. It never has a name, so it is private and goes with the process, even on SIGKILL."""

import errno
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ..spec.budget import format_bytes
from ..spec.errors import ConfigError, TightfitError
from ..spec.paths import cache_folder, user_path

_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")
_ON_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "afs", "9p", "wekafs", "fuse.")


def choose_spill_dir(given: str | None) -> Path:
    """The user's folder, or else the first usual place that is writable and on a disk of this machine."""
    if given is not None:
        return _checked(user_path(given))
    for folder in (cache_folder(), Path("/var/tmp"), Path(tempfile.gettempdir()), Path.cwd()):
        if not (filesystem_type(folder) or "").removesuffix("fuse.fuse-overlayfs").startswith(_ON_NETWORK):
            with suppress(ConfigError):
                return _checked(folder)
    raise ConfigError(
        "No writable folder on a local disk was found for the slow tier. Name one, on any disk, with spill_dir=DIR."
    )


def filesystem_type(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> str | None:
    try:
        lines = mounts.read_text(errors="replace").splitlines()
    except OSError:
        return None
    types = {Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), f[1])): f[2] for f in map(str.split, lines)}
    folder = folder.resolve()
    return next((types[parent] for parent in (folder, *folder.parents) if parent in types), None)


def _checked(folder: Path) -> Path:
    if (kind := filesystem_type(folder)) in _IN_RAM:
        raise ConfigError(
            f"spill_dir={folder} is itself in RAM ({kind}), so spilling there frees no memory. Name a folder on a disk."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"spill_dir={folder} cannot be written to ({error.strerror}). Name another folder.") from None
    return folder


class SpillFile:
    """Grows by holes: only the ranges that were written take disk space."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self._length = 0

    def extend(self, nbytes: int) -> int:
        """Add a range, and return its offset."""
        try:
            os.ftruncate(self.descriptor, self._length + nbytes)
        except OSError as error:
            raise self._explain(error) from None
        self._length += nbytes
        return self._length - nbytes

    def write(self, data: memoryview, offset: int) -> None:
        try:
            while data:
                count = os.pwrite(self.descriptor, data, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise self._explain(error) from None

    def write_zeros(self, nbytes: int, offset: int) -> None:
        zeros = memoryview(bytes(min(nbytes, 2**21)))
        for start in range(0, nbytes, len(zeros)):
            self.write(zeros[: nbytes - start], offset + start)

    def read(self, into: memoryview, offset: int) -> None:
        while into:
            count = os.preadv(self.descriptor, [into], offset)
            if not count:
                raise TightfitError(f"The spill file in {self._folder} was cut short. Check that disk.")
            into, offset = into[count:], offset + count

    def is_cached(self, offset: int) -> bool:
        """Whether the page cache is known to hold a page."""
        try:
            return os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) > 0
        except (AttributeError, OSError):
            return False

    def read_ahead(self, offset: int, nbytes: int) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, nbytes, os.POSIX_FADV_WILLNEED)

    def uncache(self, offset: int, nbytes: int, written: bool) -> None:
        """Put a range on the disk itself and take it out of the page cache."""
        if written:
            os.fsync(self.descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)

    def unmappable(self) -> TightfitError:
        """For pages that the kernel cannot supply. Touching them would end the process with SIGBUS."""
        return TightfitError(
            f"The disk that holds spill_dir={self._folder} is full or does not answer, so tensors cannot be kept there "
            f"({format_bytes(shutil.disk_usage(self._folder).free)} is free). "
            "Free some space, set spill_dir to another disk, or raise the budget."
        )

    def close(self) -> None:
        self._file.close()

    def _explain(self, error: OSError) -> Exception:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        taken, free = os.fstat(self.descriptor).st_blocks * 512, shutil.disk_usage(self._folder).free
        return TightfitError(
            f"The disk that holds spill_dir={self._folder} is full ({error.strerror}): the spill file has "
            f"{format_bytes(taken)} and {format_bytes(free)} is free. "
            "Free some space, set spill_dir to a larger disk, or raise the budget."
        )
