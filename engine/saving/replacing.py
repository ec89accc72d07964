"""Put a new folder of weights in the place of an old one.

Invariant: a file that we did not write, or that was changed since, is never removed or overwritten.
"""

import contextlib
import itertools
import json
import os
from pathlib import Path

from ..spec.paths import flush, replace_text

MANIFEST = ".written.json"
# A loader would take these for a part of the new model.
_MODEL_FILES = ("*.safetensors", "*.index.json", "*config.json", "labels.json")


def replace_folder(new: Path, folder: Path) -> None:
    """A user's files stay in ``folder`` or, where they would clash with ours, in ``NAME-earlier`` beside it."""
    replace_text(new / MANIFEST, json.dumps({str(file.relative_to(new)): _stamp(file) for file in _files(new)}))
    names = (f"{folder.name}-earlier{f'-{count}' * (count > 1)}" for count in itertools.count(1))
    earlier = next(path for path in map(folder.with_name, names) if not os.path.lexists(path))
    # The old folder steps aside whole and in plain sight, so that a crash at any point loses nothing.
    if os.path.lexists(folder):
        folder.rename(earlier)
    new.rename(folder)
    flush(folder.parent)
    if earlier.is_dir() and not earlier.is_symlink():
        _remove_ours(earlier)
        for entry in list(earlier.iterdir()):
            if not (os.path.lexists(folder / entry.name) or any(map(entry.match, _MODEL_FILES))):
                entry.rename(folder / entry.name)
        with contextlib.suppress(OSError):  # unless it is empty, it stays
            earlier.rmdir()


def _remove_ours(folder: Path) -> None:
    try:
        written = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return
    for file in _files(folder):
        if written.get(str(file.relative_to(folder))) == _stamp(file):
            file.unlink()
            if file.parent != folder and not any(file.parent.iterdir()):
                file.parent.rmdir()
    (folder / MANIFEST).unlink()


def _files(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]
