"""Find the files that a folder's owner sees in it, and open text in the encoding that it was saved in."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..spec.errors import ConfigError

# What Office, archivers and Windows leave beside a user's files.
_LITTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
# Unicode, and the code pages that Excel and Notepad save in.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp874", "cp932", "gb18030", "cp949", "big5"]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1258)]
_SAMPLE_BYTES = 1 << 16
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
    """Judged by the lines that leave ASCII, however late they come, since the encodings agree on the others."""
    import chardet

    sample = bytearray()
    with reading(path), _open_bytes(path) as file:
        while len(sample) < _SAMPLE_BYTES and (line := file.readline(_SAMPLE_BYTES)):
            sample += b"" if line.isascii() else line
    # A few damaged lines of UTF-8 are rows to name, and no reason to read all the others in a code page.
    lines = sample.splitlines()
    whole = [line for line in lines if "\ufffd" not in line.decode(errors="replace")]
    if lines and not lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and 2 * len(whole) >= len(lines):
        sample = bytearray(b"\n".join(whole))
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
