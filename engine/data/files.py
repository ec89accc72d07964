"""Find the files that a folder's owner sees in it, and open text in the encoding that it was saved in."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from ..spec.errors import ConfigError

# What Office, archivers and Windows leave beside a user's files.
_LITTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
# Unicode, and the code pages that Excel and Notepad save in.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp874", "cp932", "gb18030", "cp949", "big5"]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1258)]
_SAMPLE_LINES, _SAMPLE_LINE_BYTES = 256, 1 << 16
JSON_KINDS = (".jsonl", ".json", ".ndjson")
BROKEN_CHARACTER = re.compile("[\ud800-\udfff]")


def is_hidden(name: str) -> bool:
    return name.startswith(_LITTER)


def visible_files(root: Path) -> list[Path]:
    """Every file under a folder, in order of path. Links are followed, but not back into a folder above them."""

    def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:
            return
        with reading(folder), os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing if not is_hidden(entry.name))
        for name, is_folder in entries:
            yield from walk(folder / name, (*above, real)) if is_folder else [folder / name]

    return list(walk(root, ()))


def kind_of(path: Path) -> str:
    """The suffix in lower case, looking past ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def encoding_of(path: Path) -> str:
    """JSON is Unicode by its standard. Other text is judged by its lines that leave ASCII, however late they come."""
    with reading(path), _open_bytes(path) as file:
        if kind_of(path) in JSON_KINDS:
            return json.detect_encoding(file.read(4))
        import chardet

        lines = iter(partial(file.readline, _SAMPLE_LINE_BYTES), b"")
        sample = b"".join(islice((line for line in lines if not line.isascii()), _SAMPLE_LINES))
    return codecs.lookup(chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8").name


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every line ends in a bare line feed. A byte that does not decode becomes a lone surrogate."""
    return io.TextIOWrapper(_open_bytes(path), encoding, errors="surrogateescape")


def require_encoding(name: object) -> str:
    try:
        "".encode(str(name))
    except LookupError:
        raise ConfigError(f"data.encoding={name} is not known. Name one such as utf-8, utf-16 or cp1252.") from None
    return codecs.lookup(str(name)).name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise ConfigError(f"{path} cannot be read: {cause}. Mend it, or leave it out of the data.") from None


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]
