"""Turn a file's bytes into text, for configs and data alike. chardet names the encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from .errors import ConfigError

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Excel and Notepad save in.
CODE_PAGES = ("cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{page}" for page in range(1250, 1258)))
_SAMPLE_LINES, _SAMPLE_LINE_BYTES = 256, 1 << 16
_NOT_PLAIN_ASCII = re.compile(rb"[\x00\x80-\xff]")


def encoding_of(path: Path, candidates: Sequence[str] = UNICODE + CODE_PAGES) -> str:
    """Judged by the lines that are not plain ASCII, however late they come: the others say nothing of a code page."""
    import chardet

    with reading(path), open_bytes(path) as file:
        lines = iter(partial(file.readline, _SAMPLE_LINE_BYTES), b"")
        sample = b"".join(islice(filter(_NOT_PLAIN_ASCII.search, lines), _SAMPLE_LINES))
    found = chardet.detect(sample, include_encodings=candidates, no_match_encoding=None)
    return codecs.lookup(found["encoding"] or "utf-8").name


def read_text(path: Path) -> str:
    """A config or a template, whole, with bare line feeds. It is too short to tell one code page from another."""
    encoding = encoding_of(path, (*UNICODE, "cp1252"))
    with reading(path), open_text(path, encoding, errors="strict") as file:
        return file.read()


def open_text(path: Path, encoding: str, errors: str = "surrogateescape") -> IO[str]:
    """Every line ends in a bare line feed. By default, a byte that does not decode becomes a lone surrogate."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors=errors)


def open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read the file into a message that names it."""
    try:
        yield
    except UnicodeError:
        raise ConfigError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise ConfigError(f"{path} cannot be read: {cause}. Check the path and the file.") from None
