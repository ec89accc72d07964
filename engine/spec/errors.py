"""The failures that a user can act on. Each message names the cause and the fix, and needs no traceback."""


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
