"""Send tensors of any shape, inside any structure, to a neighbouring stage over torch.distributed."""

import pickle
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..training.ranks import PATIENCE, Ranks
from . import tape
from .absent import refusal


class Link:
    """Messages in one direction along the pipeline, in order: ``step`` is 1 towards the last stage, or -1.

    Each direction has its own process group, since NCCL runs a group's transfers one after another, and two
    neighbours that each began by sending would wait for ever.
    """

    def __init__(self, ranks: Ranks, step: int, device: torch.device) -> None:
        self._source, self._target = ranks.rank - step, ranks.rank + step
        self._device = device
        self._group = cast(dist.ProcessGroup, dist.new_group(timeout=PATIENCE))
        self._sending: dict[int, list[tuple[Any, Tensor]]] = {}
        # NCCL connects a pair at its first transfer and blocks until both are there, which later they would not be.
        greeting = torch.zeros(1, device=device)
        if 0 <= self._source < ranks.size:
            dist.recv(greeting, self._source, self._group)
        if 0 <= self._target < ranks.size:
            dist.send(greeting, self._target, self._group)

    def send(self, key: int, message: Any) -> int:
        """Start sending, and return the size that ``receive`` must be given. The tensors are held until ``finish``."""
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> tuple:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.is_cpu, pickle.dumps(tensor.cpu())
            # Memory order travels too: it decides what `view` allows, and which convolution kernels run.
            order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
            tensors.append(tensor.resolve_conj().resolve_neg().permute(order).contiguous())
            return tensor.is_cpu, tuple(tensor.shape), order, tensor.dtype

        try:
            envelope = torch.frombuffer(bytearray(tape.dumps(message, describe)), dtype=torch.uint8)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise refusal(f"what crosses a cut cannot be sent to another process ({error})") from error
        parts = [_bytes_of(tensor) for tensor in (envelope, *tensors) if tensor.numel()]
        with torch._C._DisableTorchDispatch():
            self._sending[key] = [(dist.isend(part, self._target, self._group), part) for part in parts]
        return len(envelope)

    def receive(self, size: int) -> Any:
        envelope = bytearray(size)
        self._fill(torch.frombuffer(envelope, dtype=torch.uint8))
        return tape.loads(bytes(envelope), lambda description: self._receive_tensor(*description))

    def finish(self, key: int | None = None) -> None:
        """Wait until one message has gone, or all have."""
        for sent in [key] if key is not None else list(self._sending):
            for work, _ in self._sending.pop(sent, ()):
                work.wait()

    def _receive_tensor(self, on_cpu: bool, *facts: Any) -> Tensor:
        device = torch.device("cpu") if on_cpu else self._device
        if len(facts) == 1:
            return pickle.loads(facts[0]).to(device)
        shape, order, dtype = facts
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        if tensor.numel():
            self._fill(_bytes_of(tensor))
        return tensor

    def _fill(self, part: Tensor) -> None:
        with torch._C._DisableTorchDispatch():
            dist.recv(part, self._source, self._group)


def _bytes_of(dense: Tensor) -> Tensor:
    """A tensor without gaps, in memory order and as bytes: NCCL knows only some types."""
    part = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    # The transfer uses this memory out of the residency runtime's sight. An exported tensor is one that it never moves.
    part.__dlpack__()
    return part
