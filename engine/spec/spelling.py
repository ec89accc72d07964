"""Write a message's advice in the form that its reader can paste: for ``launch``, ``launch run`` or ``fit``."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# The innermost is last. Not a ContextVar: on a GPU, autograd raises from a thread of its own.
_readers = ["launch"]


@contextmanager
def _spelled_for(reader: str) -> Iterator[None]:
    _readers.append(reader)
    try:
        yield
    finally:
        _readers.pop()


def spelled_for_python() -> AbstractContextManager[None]:
    return _spelled_for("fit")


def spelled_for_run() -> AbstractContextManager[None]:
    """The script chooses its batches and its precision, and the command line has the memory keys."""
    return _spelled_for("launch run")


def worded(for_command: str, for_script: str) -> str:
    return for_command if _readers[-1] == "launch" else for_script


def setting(key: str, value: str | bool) -> str:
    """As ``strategy.solver=syn``, or as ``solver="syn"``."""
    typed, literal = (str(value).lower(), value) if isinstance(value, bool) else (value, f'"{value}"')
    return f"{key.removeprefix('strategy.')}={literal}" if _readers[-1] == "fit" else f"{key}={typed}"


def strategies(*names: str) -> str:
    return " or ".join(setting("strategy", name) for name in names)
