"""Keep the values that a config takes from the environment out of text that is printed or stored."""

import os
import re

SHORTEST = 6  # characters. A shorter value, such as 8 or true, cannot be told from the text around it.
_values: dict[str, str] = {}


def note(*names: str) -> None:
    """The config reads these variables."""
    _values.update({name: os.environ[name] for name in names if name in os.environ})


def noted() -> list[str]:
    return list(_values)


def conceal(text: str, by_line: bool = True) -> str:
    """With ``${NAME}`` for each value, which a shell reads back. ``by_line`` also finds each line of a longer one."""
    parts = {part: name for name, value in _values.items() for part in (value, *value.splitlines() * by_line)}
    found = sorted((part for part in parts if len(part) >= SHORTEST and part in text), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, found)), lambda at: f"${{{parts[at[0]]}}}", text) if found else text


def reveal(text: str) -> str:
    """The inverse of ``conceal(text, by_line=False)``."""
    return re.sub(r"\$\{([^${}]+)\}", lambda at: _values.get(at[1], at[0]), text)
