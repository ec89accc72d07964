"""Write and read safetensors files a piece at a time.

The safetensors package wants every tensor in memory to save, and maps the whole file to load; under a budget only
one tensor is resident at once.
"""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..compat.tensors import is_wrapper
from ..memory.slicing import PIECE_BYTES, byte_size, pieces
from ..spec.errors import TightfitError
from .tensor_index import read_index

Managed = Callable[[], contextlib.AbstractContextManager[None]]

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_OF_TORCH = {"format": "pt"}


def can_hold(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain array of values that a file can hold."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or is_wrapper(tensor))
    return is_plain and can_hold(tensor.dtype)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], managed: Managed, metadata: dict[str, str] | None = _OF_TORCH
) -> int:
    """Write the file through to the disk, and return its CRC-32."""
    # Widest types first, so that every tensor is aligned for a reader that maps the file.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    header = _header(ordered, metadata)
    checksum = zlib.crc32(header)
    with path.open("wb") as file:
        file.write(header)
        for tensor in ordered.values():
            with managed():
                for data in _bytes_of(tensor):
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def tensor_checksum(tensor: Tensor) -> int:
    """The CRC-32 of its type, shape and contents. Call inside ``managed()``."""
    checksum = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for data in _bytes_of(tensor):
        checksum = zlib.crc32(data, checksum)
    return checksum


def _bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    for piece in pieces(dense) if dense.numel() else ():
        copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
        yield copy.view(-1).view(torch.uint8).numpy().data


def _header(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None) -> bytes:
    entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    offset = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise TightfitError(f"{name} is {tensor.dtype}, which safetensors cannot hold. Give it another dtype.")
        span = [offset, offset + byte_size(tensor)]
        entries[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(PIECE_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in its file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def part(self, start: int, stop: int) -> "Stored":
        """A range of its elements, row by row."""
        return Stored(self.path, self.offset + start * self.dtype.itemsize, (stop - start,), self.dtype)

    def read_into(self, target: Tensor) -> None:
        """Call inside ``managed()``. The target has this shape and dtype."""
        if not self.elements:
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for piece in pieces(target.detach()):
                data = bytearray(byte_size(piece))
                if file.readinto(data) != len(data):
                    raise TightfitError(f"{self.path} was cut short while it was being read.")
                piece.copy_(torch.frombuffer(data, dtype=self.dtype).view(piece.shape))


def stored_tensors(path: Path) -> dict[str, Stored]:
    return {name: Stored(path, at.start, at.shape, _DTYPES[at.dtype]) for name, at in read_index(path).items()}
