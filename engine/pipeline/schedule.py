"""Drive a stage by the GPipe and 1F1B schedules of torch.distributed.pipelining.

Those schedules move tensors of one fixed shape, and what crosses our cuts has none: micro-batches are uneven, lengths
vary, and a gradient may be missing. So the activation that they move is a *ticket*, one number that gives the size of
a message waiting on the Links, and the ticket's gradient is the ticket of the message that goes back.

    stage 0   F0 F1 F2          B2 B1 B0        F: receive, forward, send
    stage 1      F0 F1 F2 B2 B1 B0              B: receive, backward, send

A stage that fails sends tickets of zero from then on, so that its neighbours reach the end of the batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ..training.ranks import PATIENCE, Ranks
from .cut import Gradients, Handover
from .links import DOWN, UP, Links
from .stage import Stage

Work = Callable[[int, Handover], Any]  # a micro-batch's index and what was received -> what to send, or the result


class Schedule:
    def __init__(self, stage: Stage, ranks: Ranks, device: torch.device) -> None:
        self._stage = stage
        self._links = Links(ranks, device)
        self._group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
        self._tickets = _Tickets()
        self._schedules: dict[tuple[int, bool], Any] = {}

    def run(self, count: int, work: Work, *, backward: bool) -> list[Any]:
        """Put ``count`` micro-batches through all stages. The last gets their results, unless another has failed."""
        if (count, backward) not in self._schedules:
            with torch._C._DisableTorchDispatch():  # none of the job's tensors take part
                self._schedules[count, backward] = self._new_schedule(count, backward)
        batch = self._tickets.batch = _Batch(self._stage, self._links, count, work, backward)
        try:
            self._step(self._schedules[count, backward], count, backward)
            self._links.finish_all()
        finally:
            self._tickets.batch = None
            self._stage.abandon()
        if batch.error is not None:
            raise batch.error
        return batch.results

    def _new_schedule(self, count: int, backward: bool) -> Any:
        stage = self._stage
        part = PipelineStage(self._tickets, stage.index, stage.count, torch.device("cpu"), group=self._group)
        kind = Schedule1F1B if backward and stage.alternates(count) else ScheduleGPipe
        schedule = kind(part, count, loss_fn=(lambda ticket, _: ticket.sum()) if backward else None, scale_grads=False)
        # A schedule's first step makes extra calls to learn the shapes. Spend it on tickets alone.
        self._step(schedule, count, backward)
        return schedule

    def _step(self, schedule: Any, count: int, backward: bool) -> None:
        blanks = torch.zeros(count, dtype=torch.float64)
        inputs = [blanks] if self._stage.first else []
        schedule.step(*inputs, target=blanks if backward and self._stage.last else None)


class LoneSchedule:
    """A pipeline of one stage, the default on one GPU, has no process group and nothing to wait for."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def run(self, count: int, work: Work, *, backward: bool) -> list[Any]:
        stage, results = self._stage, []
        try:
            for piece in range(count):
                results.append(work(piece, Handover()))
                if backward and stage.alternates(count):
                    stage.backward(piece, {})
            for piece in stage.backward_order(count) if backward and not stage.alternates(count) else ():
                stage.backward(piece, {})
        finally:
            stage.abandon()
        return results


class _Batch:
    """The schedule asks only for the next forward or the next backward; this knows which micro-batch that is."""

    def __init__(self, stage: Stage, links: Links, count: int, work: Work, backward: bool) -> None:
        self.results: list[Any] = []
        self.error: Exception | None = None
        self._stage, self._links, self._count, self._work = stage, links, count, work
        self._alternates, self._ahead = stage.alternates(count) and backward, stage.ahead(count)
        self._forwards, self._backwards = iter(range(count)), iter(stage.backward_order(count))
        self._broken = False

    def forward(self, ticket: int) -> int:
        piece = next(self._forwards)
        received = Handover() if self._stage.first else self._links.receive(UP, ticket)
        return self._attempt(self._forward, piece, received)

    def backward(self, ticket: int) -> int:
        piece = next(self._backwards)
        received = {} if self._stage.last else self._links.receive(DOWN, ticket)
        self._links.finish(DOWN, piece)
        return self._attempt(self._backward, piece, received)

    def _forward(self, piece: int, received: Handover) -> int:
        result = self._work(piece, received)
        if self._stage.last:
            self.results.append(result)
            return 0
        backward_is_next = self._alternates and piece + 1 >= self._ahead
        return self._links.send(DOWN, piece, result, crossing=backward_is_next)

    def _backward(self, piece: int, received: Gradients) -> int:
        gradients = self._stage.backward(piece, received)
        if self._stage.first:
            return 0
        forward_is_next = self._alternates and piece + self._ahead < self._count
        return self._links.send(UP, piece, gradients, crossing=forward_is_next)

    def _attempt(self, action: Callable[[int, Any], int], piece: int, received: Any) -> int:
        self._broken |= received is None
        if not self._broken:
            try:
                return action(piece, received)
            except Exception as error:
                self.error, self._broken = error, True
        return 0


class _Tickets(nn.Module):
    """The stage as the schedule sees it."""

    batch: _Batch | None = None

    def forward(self, ticket: Tensor) -> Tensor:
        size = 0 if self.batch is None else self.batch.forward(int(ticket))
        # The anchor gives the first stage a backward, though its own ticket needs no gradient.
        return _Exchange.apply(ticket, torch.empty(0, requires_grad=True), self.batch, size)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, anchor: Tensor, batch: _Batch | None, size: int) -> Tensor:
        ctx.batch = batch
        return torch.full_like(ticket, size)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor, None, None, None]:
        size = 0 if ctx.batch is None else ctx.batch.backward(int(ticket))
        return torch.full_like(ticket, size), None, None, None
