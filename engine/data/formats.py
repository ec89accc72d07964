"""Read the files that MNIST and CIFAR-10 come in, as uint8 tensors."""

import gzip
import math
import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from ..spec.errors import ConfigError

CHUNK_BYTES = 1 << 20
CIFAR_SHAPE = (3, 32, 32)


def read_idx(path: Path, dimensions: int) -> Tensor:
    """An IDX array of bytes, gzipped or not."""
    with _reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
        magic, *shape = struct.unpack(f">{1 + dimensions}I", stream.read(4 + 4 * dimensions))
        if magic != 0x800 + dimensions:
            raise ValueError("it is not in the IDX format")
        # In chunks, so that the process never holds the data twice.
        values = bytearray()
        while chunk := stream.read(CHUNK_BYTES):
            values += chunk
        if not values or len(values) != math.prod(shape):
            raise ValueError(f"it holds {len(values)} values where its header says {math.prod(shape)}")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def read_cifar_batch(path: Path) -> tuple[numpy.ndarray, list[int]]:
    """The images and labels of one batch, from the binary version or the Python version."""
    with _reading(path):
        if path.suffix == ".bin":
            records = numpy.fromfile(path, numpy.uint8).reshape(-1, 1 + math.prod(CIFAR_SHAPE))
            images, labels = records[:, 1:], records[:, 0].tolist()
        else:
            with path.open("rb") as stream:
                batch = _ArrayUnpickler(stream, encoding="latin1").load()
            batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
            images, labels = numpy.asarray(batch["data"], numpy.uint8), list(batch["labels"])
        if not labels:
            raise ValueError("it is empty")
        return images.reshape(len(labels), *CIFAR_SHAPE), labels


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, so that a data file cannot run code."""

    NUMPY_NAMES = frozenset({"ndarray", "dtype", "_reconstruct", "_frombuffer"})

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in self.NUMPY_NAMES:
            return super().find_class(module, name)
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not an array")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    damage = (OSError, EOFError, ValueError, KeyError, AttributeError, struct.error, zlib.error, pickle.PickleError)
    try:
        yield
    except damage as error:
        raise ConfigError(f"{path} cannot be read ({error}). Fetch the file again.") from None
