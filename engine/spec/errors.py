"""The failures that a user can act on. Each message names the cause and the fix, and needs no traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class TightfitError(Exception):
    """Carries the ``status`` of result.json and the exit code that go with it."""

    status = "failed"
    exit_code = 1


class ConfigError(TightfitError, ValueError):
    """A bad key, value or input file."""

    exit_code = 2


class BudgetTooSmall(TightfitError):
    """The job cannot fit. ``minimum_bytes`` is a budget for the whole process that works."""

    status = "infeasible"
    exit_code = 3

    def __init__(self, message: str, minimum_bytes: int | None = None) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class Unsupported(TightfitError):
    """The strategy cannot be exact for this model."""

    status = "unsupported"
    exit_code = 3


class Fault(TightfitError):
    """An exception of the user's data, model or loss, as plain text that can go from one process to the others."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        message = f"{type(error).__name__}: {error}"
        if notes := getattr(error, "__notes__", None):
            message = f"{message.rstrip().removesuffix('.')}. {notes[-1]}"
        return cls(message, "".join(traceback.format_exception(error)))


@contextmanager
def as_fault() -> Iterator[None]:
    """Around a user's code, so that all processes can agree on its failure and save a checkpoint first."""
    try:
        yield
    except Exception as error:
        for cause in causes_of(error):
            if isinstance(cause, TightfitError):
                raise cause from cause.__cause__
        raise Fault.of(error) from error


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and what it wraps: libraries wrap what they catch, as transformers does while it loads a model."""
    while error is not None:
        yield error
        error = error.__cause__
