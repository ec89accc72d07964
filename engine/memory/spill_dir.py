"""The folder of the spill files: one that is writable and on a real disk."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

from ..spec.errors import ConfigError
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
