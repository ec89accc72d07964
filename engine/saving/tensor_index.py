"""Where each tensor lies in a safetensors file. The launcher reads this too, so nothing here imports torch."""

import json
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    path: Path
    dtype: str  # the format's name for it, such as BF16
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the file
    end: int


def read_index(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: Entry(path, entry["dtype"], tuple(entry["shape"]), *(8 + size + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }
