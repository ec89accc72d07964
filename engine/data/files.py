"""Find the files that a folder's owner sees in it, and tell each one's format and encoding."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path

from ..spec import text
from ..spec.errors import ConfigError

JSON_KINDS, CSV_KINDS, ARROW_KINDS = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
TABLE_KINDS = (*JSON_KINDS, *CSV_KINDS, *ARROW_KINDS)
# What Office, archivers and Windows leave beside a user's files.
_LITTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")


def is_hidden(name: str) -> bool:
    return name.startswith(_LITTER)


def visible_files(root: Path) -> list[Path]:
    """Every file under a folder, in order of path. Links are followed, but not back into a folder above them."""

    def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:
            return
        with text.reading(folder), os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing if not is_hidden(entry.name))
        for name, is_folder in entries:
            yield from walk(folder / name, (*above, real)) if is_folder else [folder / name]

    return list(walk(root, ()))


def kind_of(path: Path) -> str:
    """The suffix in lower case, looking past ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def encoding_of(path: Path) -> str:
    """JSON and Arrow are Unicode by their standards. A pipe can be read only once, so it is taken for UTF-8."""
    if kind_of(path) in ARROW_KINDS or not path.is_file():
        return "utf-8-sig"
    return text.encoding_of(path, text.UNICODE) if kind_of(path) in JSON_KINDS else text.encoding_of(path)


def require_encoding(name: object) -> str:
    try:
        "".encode(str(name))
    except LookupError:
        raise ConfigError(f"data.encoding={name} is not known. Name one such as utf-8, utf-16 or cp1252.") from None
    return codecs.lookup(str(name)).name
