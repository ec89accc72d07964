"""Find the buffers and weights that a step's passes write to, which replicas would otherwise come to differ in."""

import zlib

import torch
from torch import Tensor, nn

from ..compat.tensors import inner_tensors, version_of
from ..memory.slicing import pieces

# A write through `.data` leaves the version alone. So for this many steps the buffers are read too.
READ_STEPS = 3


class Written:
    """Use it inside ``managed()``. The buffers with an id in ``left_out`` are merged in another way."""

    def __init__(self, model: nn.Module, left_out: set[int]) -> None:
        self._model, self._left_out = model, left_out
        self._steps = 0
        self._marks: dict[str, tuple[int, int]] = {}
        self._checksums: dict[str, int] = {}
        self._unversioned: set[str] = set()  # seen to change with the same version, and so taken to in every step

    def tensors(self) -> dict[str, Tensor]:
        named = (*self._model.named_buffers(), *self._model.named_parameters())
        return {name: tensor for name, tensor in named if id(tensor) not in self._left_out}

    def begin_step(self) -> None:
        tensors = self.tensors()
        self._marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        buffers = dict(self._model.named_buffers()) if self._steps < READ_STEPS else {}
        self._checksums = {name: _checksum(tensor) for name, tensor in tensors.items() if name in buffers}
        self._steps += 1

    def names(self) -> list[str]:
        """Those written since ``begin_step``."""
        names = []
        for name, tensor in self.tensors().items():
            is_marked = _mark(tensor) != self._marks.get(name)
            if not is_marked and name in self._checksums and self._checksums[name] != _checksum(tensor):
                self._unversioned.add(name)
            if is_marked or name in self._unversioned:
                names.append(name)
        return names


def _mark(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), version_of(tensor)


def _checksum(tensor: Tensor) -> int:
    checksum = 0
    for inner in inner_tensors(tensor):
        for piece in pieces(inner.detach()) if inner.layout == torch.strided and inner.numel() else ():
            copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
            checksum = zlib.crc32(copy.view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
