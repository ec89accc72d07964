"""Write a message's advice in the form that its reader can paste: for the command line, or for ``fit``."""

from collections.abc import Iterator
from contextlib import contextmanager

# Not a ContextVar: on a GPU, autograd raises from a thread of its own.
_open_blocks = 0


@contextmanager
def spelled_for_python() -> Iterator[None]:
    global _open_blocks
    _open_blocks += 1
    try:
        yield
    finally:
        _open_blocks -= 1


def worded(for_command: str, for_script: str) -> str:
    return for_script if _open_blocks else for_command


def setting(key: str, value: str | bool) -> str:
    """As ``strategy.solver=syn``, or as ``solver="syn"``."""
    typed, literal = (str(value).lower(), value) if isinstance(value, bool) else (value, f'"{value}"')
    return worded(f"{key}={typed}", f"{key.removeprefix('strategy.')}={literal}")


def strategies(*names: str) -> str:
    return " or ".join(setting("strategy", name) for name in names)
