"""Read a cell that holds a list, in a file that can store one or as the text that a CSV file makes of it."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from .records import Record

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED = re.compile(rf"\[(?:\s*(?:{_QUOTED}|-?\d+(?:\.\d*)?(?![\d.]))(?:\s*,)?)*+\s*\]")  # by Python or NumPy


def read_list(record: Record, column: str, split: Callable[[str], list[str]]) -> list[str] | None:
    """``split`` takes any other text apart. None if the cell has no value."""
    value = record.fields[column]
    if value is None or value != value:
        return None
    items = value if isinstance(value, list) else _items(record.text(value, column).strip(), split)
    return [record.text(item, column) for item in items]


def _items(text: str, split: Callable[[str], list[str]]) -> list[Any]:
    if not (text.startswith("[") and text.endswith("]")):
        return split(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    if _PRINTED.fullmatch(text):
        # One at a time: NumPy prints no commas, and Python would join its strings into one.
        with warnings.catch_warnings(action="ignore"):
            try:
                return [ast.literal_eval(item) for item in re.findall(rf"{_QUOTED}|[-\d.]+", text)]
            except (SyntaxError, ValueError):
                pass
    inner = text[1:-1]
    is_listed = ", " in inner and " ," not in inner  # and not a sentence in brackets, whose commas are words
    return inner.split(", ") if is_listed else split(text if inner[:1].isspace() or "]" in inner else inner)
