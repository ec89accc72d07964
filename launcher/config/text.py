"""Decode a config file as editors, shells and word processors save it."""

import codecs
import re
from pathlib import Path

from tightfit.engine.spec.errors import ConfigError

MAX_FILE_BYTES = 256 * 1024
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Text pasted from a web page brings spaces that look ordinary and characters that do not show at all.
_PASTED = dict.fromkeys(map(ord, "\u00a0\u2007\u2009\u202f"), " ") | dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))


def read_text(path: Path) -> str:
    """The file's text, with plain newlines and plain spaces."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is larger than {MAX_FILE_BYTES // 1024} KiB, the limit for a config file. "
            "Keep data in files of its own and name them by path."
        )
    try:
        text = _decode(data)
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None
    text = re.sub(r"\r+\n|\r", "\n", text).translate(_PASTED).rstrip("\x1a\0")  # DOS ends a file with Ctrl-Z
    return re.sub(r"^```\w* *$", "", text, flags=re.MULTILINE)  # the fence of a block copied from Markdown


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252")
