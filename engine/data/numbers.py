"""Read a column of numbers that may have decimal commas, or separators between thousands.

4,5 and 1.234,5 can be read in one way only. 1,234 and 1.234 are read as the column's other numbers are.
"""

import re

from ..spec.errors import ConfigError
from .records import Record, shown

MARKS = {"point": ".", "comma": ","}
_MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
_PLAIN = str.maketrans("\u2212\u2013\uff0d\uff0e\uff0c\u066b\xa0\u2009\u202f\u2019", "---.,.   '")
_LARGEST = 3e38  # of float32


def readings_of(record: Record, column: str, marks: dict[str, str]) -> list[float] | None:
    """A cell's value with a decimal point and with a decimal comma, or its only one twice. None if it is empty.

    ``marks`` is told the first place that shows each mark to be the decimal one, or that leaves it in doubt.
    """
    value = record.fields[column]
    text = record.text(value, column).translate(_PLAIN).strip()
    if text.casefold() in _MISSING:
        return None
    if isinstance(value, str):
        readings = {name: number for name, mark in MARKS.items() if (number := _read(text, mark)) is not None}
    else:
        readings = dict.fromkeys(MARKS, float(value)) if hasattr(value, "__float__") else {}
    if not readings or any(abs(number) > _LARGEST for number in readings.values()):
        raise record.error(f"{column} must be a number, not `{shown(value)}`. Mend the row, or change model.task.")
    if len(readings) == 1:
        marks.setdefault(next(iter(readings)), record.place)
    elif readings["point"] != readings["comma"]:
        marks.setdefault("," if "," in text else ".", f"{record.place} has the label `{text}`")
    return [*readings.values()] * (2 // len(readings))


def decimal_mark(marks: dict[str, str], given: str | None) -> str:
    """``point`` or ``comma``, for the numbers that can be read with either."""
    shown_marks = [name for name in MARKS if name in marks]
    if given or len(shown_marks) == 1:
        return given or shown_marks[0]
    if doubt := marks.get(",") or (shown_marks and marks.get(".")):
        raise ConfigError(
            f"{doubt}, which may have decimals or thousands. Set data.decimal=comma or data.decimal=point."
        )
    return "point"


def _read(text: str, mark: str) -> float | None:
    text = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)  # as accounts write what is negative
    between = "[ '" + ("," if mark == "." else ".") + "]"
    whole = rf"[1-9]\d{{0,2}}(?:{between}\d{{3}})+|\d*"
    parts = re.fullmatch(rf"([+-]?)({whole})(?:[{mark}](\d*))?([eE][+-]?\d{{1,3}})?", text)
    if parts is None or not (parts[2] or parts[3]):
        return None
    sign, before, after, exponent = parts.groups("")
    return float(f"{sign}0{re.sub(between, '', before)}.{after}{exponent}")
