"""Compare saved tensors a piece at a time, without torch: the model may be far larger than memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tightfit.engine.saving.tensor_index import Entry, read_index

_PIECE_BYTES = 2**22
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<f4", "BF16": "<u2"}


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float


def saved_tensors(folder: Path) -> dict[str, Entry]:
    """The tensors of a run's weights, in the order in which they were saved."""
    shards = sorted((folder / "weights").glob("*.safetensors"))
    return {name: entry for shard in shards for name, entry in read_index(shard).items()}


def _pieces(tensor: Entry) -> Iterator[bytes]:
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for start in range(tensor.start, tensor.end, _PIECE_BYTES):
            yield file.read(min(_PIECE_BYTES, tensor.end - start))


def difference(ours: Entry, theirs: Entry, tolerance: Tolerance | None) -> str | None:
    """How two tensors differ, or None. Without a tolerance they must have the same bits."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype} {list(ours.shape)} against {theirs.dtype} {list(theirs.shape)}"
    largest = None
    for left, right in zip(_pieces(ours), _pieces(theirs), strict=True):
        if left == right:
            continue
        if ours.dtype not in _FLOATS:
            return f"other {ours.dtype} values"
        a, b = _floats(left, ours.dtype), _floats(right, ours.dtype)
        if tolerance is None or not np.allclose(a, b, tolerance.relative, tolerance.absolute, equal_nan=True):
            with np.errstate(invalid="ignore"):
                largest = np.maximum(largest or 0.0, np.abs(a - b)[a != b].max(initial=0.0))
    return None if largest is None else f"by up to {largest:.3g}"


def _floats(data: bytes, dtype: str) -> np.ndarray:
    values = np.frombuffer(data, _FLOATS[dtype])
    if dtype == "BF16":  # the upper half of a float32
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float64)
