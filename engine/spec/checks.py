"""Checks of keys' values. Each takes a key and a value as typed, and returns the value as the config stores it."""

import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

from .budget import parse_budget, parse_size
from .environment import conceal
from .errors import ConfigError
from .metric_names import BUILT_IN
from .paths import AUTO, RUN_FOLDER, SWEEP_FOLDER, user_path
from .spelling import worded
from .words import fold, match, read_scalar, show, suggest

Check = Callable[[str, Any], Any]
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _shown(value: Any) -> str:
    return conceal(show(value))[:200]


def _wrong(key: str, value: Any, wanted: str) -> ConfigError:
    hint = ""
    if isinstance(value, list):
        hint = worded(f" To sweep, run launch -m {key}={','.join(map(show, value[:3]))}.", "")
    elif re.search(r"\d[, ']\d", str(value)):
        hint = " Write decimals with a point, and no commas or other separators."
    return ConfigError(f"{key}={_shown(value)} must be {wanted}.{hint}")


def _as_number(value: Any) -> float | None:
    value = read_scalar(value.strip()) if isinstance(value, str) else value
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return value if is_number and abs(value) < 1e300 else None


def whole(least: int, most: int = 2**63 - 1) -> Check:
    def check(key: str, value: Any) -> int:
        number = _as_number(value)
        if number is None or number != int(number) or not least <= number <= most:
            limit = f"from {least} to {most}" if number and number > most else f"of at least {least}"
            raise _wrong(key, value, f"a whole number {limit}")
        return int(number)

    return check


def real(wanted: str = "a number", allowed: Callable[[float], bool] = math.isfinite) -> Check:
    def check(key: str, value: Any) -> float:
        number = _as_number(value)
        if number is None or not allowed(number):
            raise _wrong(key, value, wanted)
        return float(number)

    return check


def one_of(*names: str) -> Check:
    def check(key: str, value: Any) -> str:
        found = match(show(value), names)
        if found is None:
            raise ConfigError(f"{key}={show(value)} must be one of {', '.join(names)}.{suggest(show(value), names)}")
        return found

    return check


def optional(check: Check) -> Check:
    return lambda key, value: None if show(value).lower() in ("null", "none", "") else check(key, value)


def flag(key: str, value: Any) -> bool:
    word = read_scalar(value.strip()) if isinstance(value, str) else value
    if word not in (True, False):
        raise _wrong(key, value, worded("true or false", "True or False"))
    return bool(word)


def path(key: str, value: Any) -> str:
    if isinstance(value, bool | list | dict) or "\0" in str(value):
        raise _wrong(key, value, "a path")
    return value if str(value).startswith((RUN_FOLDER, SWEEP_FOLDER)) else str(user_path(value).absolute())


def resume(key: str, value: Any) -> str:
    return match(show(value), [AUTO]) or path(key, value)


def budget(key: str, value: Any) -> str:
    if isinstance(value, list):
        raise _wrong(key, value, "one size or share")
    parse_budget(show(value), key)
    return show(value).replace(" ", "")


def size(key: str, value: Any) -> str:
    parse_size(show(value), key)
    return show(value).replace(" ", "")


def device(key: str, value: Any) -> str:
    name = show(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", name):
        raise _wrong(key, value, "auto, cpu, cuda or cuda:N")
    return name


def duration(key: str, value: Any) -> float:
    parts = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", show(value).strip().lower())
    if parts is None or parts[2] not in _SECONDS or float(parts[1]) == 0:
        raise _wrong(key, value, "a time above zero, such as 90s, 10m or 2h")
    return float(parts[1]) * _SECONDS[parts[2]]


def interval(key: str, value: Any) -> int | str:
    """A count of steps, or a time with its unit."""
    if _as_number(value) is not None:
        return whole(1)(key, value)
    try:
        duration(key, value)
    except ConfigError:
        raise _wrong(key, value, "a count of steps, a time such as 15m, or null") from None
    return show(value).replace(" ", "").lower()


def accuracy(key: str, value: Any) -> float:
    share = _as_share(value)
    if share is None or not 0 <= share <= 1:
        raise _wrong(key, value, "a share from 0 to 1, such as 0.88 or 88%")
    return share


def count_or_share(key: str, value: Any) -> float:
    number = _as_share(value)
    if number is not None and 0 < number < 1:
        return number
    if number is None or number < 0 or number != int(number) or (number and show(value).strip().endswith("%")):
        raise _wrong(key, value, "a whole number, or a share below 1 such as 0.05 or 5%")
    return int(number)


def _as_share(value: Any) -> float | None:
    text = show(value).strip()
    number = _as_number(text.removesuffix("%"))
    return number / 100 if number is not None and text.endswith("%") else number


@optional
def metric_limit(key: str, value: Any) -> float:
    limit = _as_share(value)
    if limit is None:
        raise _wrong(key, value, "a number, such as 0.88 or 88%")
    return limit


def multiple(key: str, value: Any) -> float:
    return positive(key, value.lower().removesuffix("x") if isinstance(value, str) else value)


def balance(key: str, value: Any) -> str | list[int]:
    if isinstance(value, list) and value:
        return [whole(1)(key, units) for units in value]
    if match(show(value), ("time", "size")) is None:
        raise ConfigError(f"{key}={show(value)} must be time, size or the units of each stage, as in [4,2].")
    return str(value).strip().lower()


def betas(key: str, value: Any) -> list[float]:
    if not isinstance(value, list) or len(value) < 2:
        raise ConfigError(f"{key}={show(value)} must be a list of numbers, as in [0.9,0.999].")
    return [below_one(key, beta) for beta in value]


def param_groups(key: str, value: Any) -> list[dict[str, Any]]:
    groups = items(value)
    if not all(isinstance(group, dict) and isinstance(group.get("match"), str) and len(group) > 1 for group in groups):
        raise ConfigError(
            f"{key}={_shown(value)} must be a list of groups, each with a glob under `match` and some optimizer "
            "options, as in [{match:'*norm*',weight_decay:0}]."
        )
    for index, group in enumerate(groups):
        for name in group:
            if check := OPTIMIZER_OPTIONS.get(name):
                group[name] = check(f"{key}.{index}.{name}", group[name])
    return groups


def metrics(key: str, value: Any) -> list[str | dict[str, Any]]:
    """Each is a built-in one's name, or a ``_target_`` with its arguments and the ``name`` to report it under."""
    found = [_metric(key, item) for item in listed_metrics(value)]
    names = [metric_name(item) for item in found]
    if twice := next((name for name in names if names.count(name) > 1 or name == "loss"), None):
        raise ConfigError(f"{key} would report val_{twice} twice. Remove one, or give a _target_ its own `name`.")
    return found


def listed_metrics(value: Any) -> list[Any]:
    """They may be written as a mapping by name."""
    if isinstance(value, dict) and "_target_" not in value:
        return [{"name": name, **item} if isinstance(item, dict) else item or name for name, item in value.items()]
    return items(value)


def metric_name(metric: str | dict[str, Any]) -> str:
    return metric if isinstance(metric, str) else metric["name"]


def _metric(key: str, item: Any) -> str | dict[str, Any]:
    if isinstance(item, dict) and isinstance(item.get("_target_"), str):
        own_name = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", item["_target_"].rpartition(".")[2])
        return item | {"name": val_metric(f"{key}.name", item.get("name", own_name)).removeprefix("val_")}
    if not isinstance(item, str):
        raise ConfigError(f"{key} holds {_shown(item)}. Give names, as in [accuracy,f1], or each a _target_.")
    return one_of(*BUILT_IN)(key, val_metric(key, item).removeprefix("val_"))


def val_metric(key: str, value: Any) -> str:
    """A validation metric's name, given with or without its ``val_``."""
    if not isinstance(value, str) or not re.fullmatch(r"\w+", fold(value), re.ASCII):
        raise ConfigError(f"{key}={_shown(value)} must be a metric's name, such as val_loss or val_f1.")
    return "val_" + fold(value).removeprefix("val_")


def logger(key: str, value: Any) -> str:
    return one_of("none", "tensorboard", "wandb", "mlflow")(key, value or "none")


def items(value: Any) -> list[Any]:
    """One item needs no brackets."""
    return value if isinstance(value, list) else [] if show(value).lower() in ("null", "none") else [value]


def like(default: Any) -> Check | None:
    """A check for a target's argument, from the type of its default."""
    if isinstance(default, bool):
        return optional(flag)
    if not isinstance(default, int | float):
        return None

    def check(key: str, value: Any) -> Any:
        if isinstance(value, list):  # as a size of 224 may become [224,160]
            return [check(key, item) for item in value]
        number = _as_number(value)
        if number is None:
            raise _wrong(key, value, "a number")
        return int(number) if isinstance(default, int) and number == int(number) else number

    return optional(check)


positive = real("a number above 0", lambda number: number > 0)
not_negative = real("a number of at least 0", lambda number: number >= 0)
below_one = real("a number from 0 to below 1", lambda number: 0 <= number < 1)

# Also for a parameter group's own values of them.
OPTIMIZER_OPTIONS: dict[str, Check] = {
    "lr": not_negative,
    "momentum": not_negative,
    "weight_decay": not_negative,
    "betas": betas,
    "scale": optional(real("a number of at least 1", lambda number: number >= 1)),
    "smoothing": optional(below_one),
}
