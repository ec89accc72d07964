"""The user's code and data that a job was made from, so that a resume or a sweep notices when they have changed.

They are the user's own modules, the files and folders that the model's and the data's keys name, and the files that
their targets open while they build. A run's folder has a digest of each in .hydra/inputs.json.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tightfit.engine.spec.environment import conceal, reveal
from tightfit.engine.spec.paths import cache_folder, is_library_file, is_users_module, replace_text, user_path

from ..config.settings import flatten

FILE = Path(".hydra", "inputs.json")
# Past these, the rest of a folder is known by its files' names, sizes and times.
_MOST_BYTES, _MOST_FILES = 256 * 2**20, 2000
_PATH_KEYS = ("path", "val_path", "root", "name")
_RUN_MARKS = (".hydra", "sweep.json")


class Inputs:
    """Gathers them in the job's process."""

    def __init__(self, folder: Path, cwd: Path) -> None:
        self._folder, self._cwd, self._began = folder, cwd, time.time_ns()
        self._is_first = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
        self._digests: dict[Path, str] = {}
        self._maybe_outputs: set[Path] = set()

    def watching(self, build: Callable[..., Any], option: dict[str, Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def watched(**offers: Any) -> Any:
            with _noting_reads() as opened:
                built = build(**offers)
            self._add(_paths(option.get(key) for key in _PATH_KEYS))
            self._add(_paths(islice((path for path in opened if _is_users(path, self._cwd)), _MOST_FILES)))
            # Any other text may name a file by chance, as "/" does, or name a place to write to.
            others = [path for path in _paths(flatten(option).values()) if not self._cwd.is_relative_to(path)]
            self._maybe_outputs |= set(others) - self._digests.keys()
            self._add(others)
            self._write()
            return built

        return watched

    def finish(self) -> None:
        """Modules may have been imported late, and what has changed while the job ran may be its own output."""
        for path in self._maybe_outputs & self._digests.keys():
            if _digest(path) != self._digests[path] or path == self._folder.parent:
                del self._digests[path]
        self._write()

    def _add(self, paths: Iterable[Path]) -> None:
        for path in paths if self._is_first else ():
            is_output = path.is_file() and self._began < path.stat().st_mtime_ns <= time.time_ns()
            if path not in self._digests and not is_output and not path.is_relative_to(self._folder):
                self._digests[path] = _digest(path)

    def _write(self) -> None:
        modules = (str(module.__file__) for module in list(sys.modules.values()) if is_users_module(module))
        self._add(_paths(path for path in modules if _is_users(path, self._cwd)))
        named = {self._name(path): digest for path, digest in self._digests.items()}
        with contextlib.suppress(OSError):
            if self._is_first:
                replace_text(self._folder / FILE, json.dumps(named, indent=2) + "\n")

    def _name(self, path: Path) -> str:
        """Relative where it can be, so that a project that is moved keeps its results."""
        name = conceal(str(path), by_line=False)
        return str(path.relative_to(self._cwd)) if name == str(path) and path.is_relative_to(self._cwd) else name


def _paths(values: Iterable[Any]) -> Iterator[Path]:
    """The files and folders that the texts among the values name."""
    for value in values:
        if isinstance(value, list):
            yield from _paths(value)
        elif isinstance(value, str) and value and os.path.exists(user_path(value)):
            yield Path(os.path.abspath(user_path(value)))


def changed_inputs(run: Path, cwd: Path, digests: dict[Path, str]) -> list[str] | None:
    """Those that are not as they were; None if the run has no record. ``digests`` spares reading a path twice."""
    try:
        recorded = dict(json.loads((run / FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    paths = {name: cwd / reveal(name) for name in recorded}
    digests |= {path: _digest(path) for path in paths.values() if path not in digests}
    return [name for name, path in paths.items() if digests[path] != recorded[name]]


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


@contextlib.contextmanager
def _noting_reads() -> Iterator[list[str]]:
    """An audit hook would see the same, but could not be removed, and would slow every step."""
    opened: list[str] = []
    plain_open = builtins.open

    def noting(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        stream = plain_open(file, mode, *args, **kwargs)
        if builtins.open is noting and not isinstance(file, int) and set(mode) <= set("rbt"):
            opened.append(os.path.abspath(os.fsdecode(file)))
        return stream

    builtins.open = io.open = noting
    try:
        yield opened
    finally:
        builtins.open = io.open = plain_open


def _is_users(path: str, cwd: Path) -> bool:
    """A project may itself lie in one of the system's places, as a container's does in /usr/src/app."""
    system = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", f"{sys.prefix}/lib", f"{cache_folder().parent}/")
    is_systems = path.startswith(system) and not (f"{cwd}/".startswith(system) and path.startswith(f"{cwd}/"))
    is_cached = "/.cache/" in path or "/__pycache__/" in path or path.startswith(f"{cache_folder()}/")
    return not (is_library_file(path) or is_systems or is_cached)


def _digest(path: Path) -> str:
    digest, size, count = hashlib.sha256(), 0, 0
    for file in _files(path):
        with contextlib.suppress(OSError):
            status = file.stat()
            size, count = size + status.st_size, count + 1
            digest.update(os.fsencode(f"{file.relative_to(path)} {status.st_size} "))
            if size > _MOST_BYTES or count > _MOST_FILES:
                digest.update(str(int(status.st_mtime)).encode())
            else:
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


def _files(path: Path) -> Iterator[Path]:
    """Without hidden ones, and without the folders of runs that lie among the data."""
    if path.is_file():
        yield path
    entered = set()
    for parent, folders, names in os.walk(path, followlinks=True):
        is_run = parent != str(path) and any(mark in (*folders, *names) for mark in _RUN_MARKS)
        if is_run or (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if not name.startswith(".")))
