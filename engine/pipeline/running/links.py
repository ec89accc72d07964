"""Send tensors of any shape, with a tape, to the neighbouring stages over torch.distributed.

A message is an *envelope*, which describes it and always travels on the CPU, and then its tensors.

NCCL runs a group's batches of transfers one after another, each until the peer has answered it, and promises nothing
for two groups in use at once. Invariant: there is one group, and where two neighbours send to each other at the same
time, each puts its sends and receives in one batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ...compat.dispatch import without_modes
from ...control.controller import Controller
from ...distributed.ranks import PATIENCE, Ranks
from ..partial.cut import Handover
from .envelope import Envelope, pack

DOWN, UP = 1, -1  # towards the last stage, and towards the first


class Links:
    """Messages in each direction arrive in the order that they were sent."""

    def __init__(self, ranks: Ranks, controller: Controller) -> None:
        device = controller.device
        self._rank, self._device, self._controller = ranks.rank, device, controller
        self._group = cast(dist.ProcessGroup, dist.new_group(timeout=PATIENCE))
        self._sending: dict[tuple[int, int], tuple[list[Any], list[dist.P2POp]]] = {}
        self._crossing: list[dist.P2POp] = []
        # A group's first call must involve all its members. NCCL then connects a pair at its first transfer in each
        # direction, and blocks until both are there, which later they would not be.
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)
        sides = [side for side in (UP, DOWN) if 0 <= ranks.rank + side < ranks.size]
        ways = [(way, side) for side in sides for way in (dist.isend, dist.irecv)]
        _complete([self._transfer(way, torch.zeros(1, device=device), side) for way, side in ways])

    def send(self, side: int, key: int, message: Handover, *, crossing: bool) -> int:
        """Start sending, and return the size that ``receive`` must be given. The tensors are held until ``finish``.

        ``crossing`` says that the next call here is a ``receive`` from that neighbour, and that the neighbour sends
        that message before it receives this one.
        """
        text, tensors = pack(message)
        envelope = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        transfers = [self._transfer(dist.isend, tensor, side) for tensor in (envelope, *tensors) if tensor.numel()]
        if crossing:
            transfers, self._crossing = transfers[:1], transfers[1:]
        self._sending[side, key] = _start(transfers), transfers
        return len(envelope)

    def receive(self, side: int, size: int) -> Handover | None:
        """A size of zero stands for a message that was never sent, and gives None."""
        transfers, self._crossing = self._crossing, []
        if not size:
            _complete(transfers)
            return None
        with self._controller.without_refusal():
            text = bytearray(size)
            _complete([self._transfer(dist.irecv, torch.frombuffer(text, dtype=torch.uint8), side)])
            envelope = Envelope(bytes(text), self._device)
            _complete(transfers + [self._transfer(dist.irecv, t, side) for t in envelope.tensors if t.numel()])
            return envelope.open()

    def finish(self, side: int, key: int) -> None:
        """Wait until a message has gone."""
        works, _ = self._sending.pop((side, key), ((), ()))
        for work in works:
            work.wait()

    def finish_all(self) -> None:
        for side, key in list(self._sending):
            self.finish(side, key)

    def _transfer(self, way: Any, dense: Tensor, side: int) -> dist.P2POp:
        """Of a tensor without gaps, in memory order and as bytes: NCCL knows only some types."""
        part = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        # This memory is used out of the residency runtime's sight. An exported tensor is one that it never moves.
        part.__dlpack__()
        return dist.P2POp(way, part, self._rank + side, self._group)


def _start(transfers: Sequence[dist.P2POp]) -> list[Any]:
    """One batch for each backend."""
    batches: dict[torch.device, list[dist.P2POp]] = defaultdict(list)
    for transfer in transfers:
        batches[transfer.tensor.device].append(transfer)
    with without_modes():
        return [work for batch in batches.values() for work in dist.batch_isend_irecv(batch)]


def _complete(transfers: Sequence[dist.P2POp]) -> None:
    for work in _start(transfers):
        work.wait()
