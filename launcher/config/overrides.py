"""Read ``key=value`` arguments with Hydra's grammar, sweeps included."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, QuotedString
from hydra.errors import HydraException

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.words import fold, read_scalar

from .settings import Setting
from .yaml_file import MAX_DEPTH, excess_of_key

MAX_JOBS = 1000
_ARGUMENT = re.compile(r"(\+\+|\+|~)?([\w./@-]+)(?:=(.*))?", re.DOTALL | re.ASCII)
_SIZE_KEYS = ("budget", "host_budget", "expect.peak")


@dataclass(frozen=True)
class Axis:
    """One argument, with the values that it takes."""

    argument: str
    values: list[Setting]
    is_interval: bool = False  # its one value then lies in the middle, and stands for those that a search will choose

    @property
    def key(self) -> str:
        return self.values[0].key

    @property
    def is_swept(self) -> bool:
        return self.is_interval or len(self.values) > 1


def read_overrides(arguments: list[str], loader: ConfigLoader) -> list[Axis]:
    """The last mention of a key wins."""
    parser = OverridesParser.create(config_loader=loader)
    axes = [_read(argument, parser) for argument in arguments]
    return list({axis.key: axis for axis in axes}.values())


def expand(axes: list[Axis]) -> list[list[Setting]]:
    """Every combination of the values."""
    if math.prod(len(axis.values) for axis in axes) > MAX_JOBS:
        swept = ", ".join(axis.key for axis in axes if axis.is_swept)
        raise ConfigError(f"The sweep over {swept} has more than {MAX_JOBS} jobs, the limit. Split it.")
    return [list(settings) for settings in itertools.product(*(axis.values for axis in axes))]


def _read(argument: str, parser: OverridesParser) -> Axis:
    parts = _ARGUMENT.fullmatch(argument)
    if parts is None or (parts[3] is None and parts[1] != "~"):
        raise ConfigError(f"Cannot read `{argument}`. Write key=value, with no spaces around the equals sign.")
    prefix, text = parts[1] or "", parts[3]
    head, dot, rest = parts[2].partition(".")
    key = fold(head) + dot + rest
    if excess := excess_of_key(key):
        raise ConfigError(f"{excess}.")
    if prefix == "~":
        return Axis(argument, [Setting(key, None, prefix)])
    if max(itertools.accumulate((letter in "[{(") - (letter in "]})") for letter in text), default=0) > MAX_DEPTH:
        raise ConfigError(f"The value of {key} is nested deeper than {MAX_DEPTH} levels, the limit. Flatten it.")
    if not text.strip():  # as from a shell variable that is not set
        raise ConfigError(f"{argument} has no value. Give one, or write {key}=null to unset it.")
    key = "strategy" if key == "strategy.name" else key
    if _has_decimal_comma(key, text):
        raise ConfigError(
            f"{argument} has a comma, which separates the values of a sweep. Write decimals with a point and "
            "no separators (1.5GB, 0.001, 4000); to sweep sizes, give each its unit."
        )
    try:
        override = parser.parse_overrides([f"{key}={text}"])[0]
        if isinstance(interval := override.value(), IntervalSweep):
            ends: list[Any] = [interval.start, interval.end]
            middle = sum(ends) // 2 if isinstance(interval.start, int) else sum(ends) / 2
            return Axis(argument, [Setting(key, middle, prefix)], is_interval=True)
        values = _values(override)
    except HydraException as error:
        # The grammar has no accents, brackets or equals signs in unquoted text, and paths have all three.
        if re.match(r"""\s*(['"\[{]|[a-z_]+\()""", text):
            reason = str(error).splitlines()[0]
            raise ConfigError(f"Cannot read {argument}: {reason}. Close each quote and bracket.") from None
        values = [read_scalar(part.strip()) for part in text.split(",")]
    if not values or (len(values) > 1 and None in values and re.search(r"^,|,\s*(,|$)", text)):
        raise ConfigError(f"{argument} has an empty value. Separate the values by single commas, with no spaces.")
    return Axis(argument, [Setting(key, value, prefix, text=text if len(values) == 1 else "") for value in values])


def _has_decimal_comma(key: str, text: str) -> bool:
    if key in _SIZE_KEYS and re.search(r"(^|,)\d+,\d+\s*[a-z%]", text, re.IGNORECASE):
        return True
    return re.fullmatch(r"\d+(,0\d+)+", text) is not None


def _values(override: Override) -> list[Any]:
    if not override.is_sweep_override():
        return [override.value()]
    return [_plain(value) for value in itertools.islice(override.sweep_iterator(), MAX_JOBS + 1)]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
