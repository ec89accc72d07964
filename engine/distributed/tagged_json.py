"""Nested Python values as JSON and back, with tuples and dicts of any keys kept as they are.

Processes exchange this and checkpoints hold it, since reading it, unlike a pickle, runs no code.
"""

from collections.abc import Callable
from typing import Any, NoReturn


def _refuse(value: Any, path: str = "") -> NoReturn:
    raise TypeError(f"{value!r} is not plain data.")


def to_json(value: Any, other: Callable[[Any, str], dict[str, Any]] = _refuse, path: str = "") -> Any:
    """``other(value, path)`` stands in for what is not plain data, with a dict that has no key "tuple" or "dict"."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {"dict": [[to_json(k, other, path), to_json(v, other, f"{path}/{k}")] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [to_json(item, other, f"{path}/{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    return other(value, path)


def from_json(value: Any, other: Callable[[dict[str, Any]], Any] = _refuse) -> Any:
    if isinstance(value, list):
        return [from_json(item, other) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(from_json(value["tuple"], other))
    if "dict" in value:
        return {from_json(key, other): from_json(item, other) for key, item in value["dict"]}
    return other(value)
