"""Read and print budgets and sizes."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

from .errors import ConfigError

MIB = 2**20
_UNITS = {"b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z%]*)")


@dataclass(frozen=True)
class Budget:
    """A size in bytes for the whole process, a share of the tensors, or neither: what is free now."""

    size: int | None = None
    share: float | None = None

    def __str__(self) -> str:
        if self.share is not None:
            return f"{self.share * 100:g}%"
        return "auto" if self.size is None else format_bytes(self.size)


def parse_budget(value: object, key: str = "budget") -> Budget:
    """Read ``auto``, a size such as ``1.5GB``, or a share such as ``50%`` or ``0.5``."""
    text = str(value).strip().lower()
    if text == "auto":
        return Budget()
    if re.search(r"\d,\d", text):
        raise ConfigError(f"{key}={value} has a comma. Write decimals with a point and no separators, as in 1.5GB.")
    match = _QUANTITY.fullmatch(text)
    if match is None or float(match[1]) <= 0:
        raise ConfigError(f"{key}={value} is not a size above zero (2GiB, 800MB), a share (50%) or auto.")
    number, unit = float(match[1]), match[2]
    if unit in _UNITS:
        return Budget(size=max(1, round(number * _UNITS[unit])))
    if unit == "%":
        if number > 100:
            raise ConfigError(f"{key}={value} is above 100%. Give a share up to 100%, or a size such as 2GiB.")
        return Budget(share=number / 100)
    if unit:
        raise ConfigError(f"{key}={value} has an unclear unit. Use MB, MiB, GB, GiB or %.")
    if number > 1:
        raise ConfigError(f"{key}={value} needs a unit, as in {match[1]}MiB or {match[1]}GB; a share is written 50%.")
    return Budget(share=number)


def parse_size(value: object, key: str) -> int:
    """Read a size in bytes, where a share or ``auto`` would mean nothing."""
    with suppress(ConfigError):  # Its advice would name shares.
        if size := parse_budget(value).size:
            return size
    raise ConfigError(f"{key}={value} must be a size above zero with a unit, such as 2GiB or 1.5GB.")


def format_bytes(size: float, round_up: bool = False) -> str:
    """Print a size as ``budget`` reads it. Round a suggested budget up, so that pasting it works."""
    unit, name = (MIB, "MiB") if size >= MIB else (1024, "KiB") if size >= 1024 else (1, "B")
    return f"{math.ceil(size / unit) if round_up else round(size / unit)}{name}"
