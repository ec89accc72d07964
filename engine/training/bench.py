"""Time repetitions of a step."""

from ..errors import ConfigError
from ..result import Result
from .session import Session


def bench(session: Session, result: Result) -> None:
    raise ConfigError("launch bench is not available yet.")
