"""Drive a stage by the GPipe and 1F1B schedules of torch.distributed.pipelining.

Those schedules move tensors of one fixed shape, and what crosses our cuts has none: micro-batches are uneven, lengths
vary, and a gradient may be missing. So the activation that they move is a *ticket*, one number that gives the size of
a message waiting on the Links, and the ticket's gradient is the ticket of the message that goes back.

    stage 0   F0 F1 F2          B2 B1 B0        F: receive, forward, send
    stage 1      F0 F1 F2 B2 B1 B0              B: receive, backward, send

A stage that fails sends tickets of zero from then on, so that its neighbours reach the end of the batch, where all
agree on the error. A failed transfer is no such error: neighbours may be left waiting, and stop when this process does.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ...compat.dispatch import without_modes
from ...compat.modes import dispatching_as_now
from ...distributed.ranks import PATIENCE
from ...spec.errors import as_fault
from ..partial.cut import Handover
from .links import DOWN, UP, Links
from .stage import Stage, Turn

Work = Callable[[int, Handover], Any]  # a micro-batch's index and what was received -> what to send, or the result


class Schedule:
    def __init__(self, stage: Stage, links: Links) -> None:
        self._stage, self._links = stage, links
        self._group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
        self._tickets = _Tickets()
        self._schedules: dict[tuple[int, bool], Any] = {}

    def run(self, count: int, work: Work, *, backward: bool) -> list[Any]:
        """Put ``count`` micro-batches through all stages. The last gets their results, unless another has failed."""
        batch = _Batch(self._stage, self._links, self._stage.turns(count, backward=backward), work)
        try:
            # The runtime must not see the tickets: making room for one could refuse the job on this stage alone, or
            # wait for a GPU that is sending to a stage which has no ticket yet.
            with without_modes():
                self._tickets.has_backward = backward
                if (count, backward) not in self._schedules:
                    self._schedules[count, backward] = self._new_schedule(count, backward)
                self._tickets.batch = batch
                self._step(self._schedules[count, backward], count, backward)
            self._links.finish_all()
        finally:
            self._tickets.batch = None
            self._stage.abandon()
        if batch.error is not None:
            with as_fault():
                raise batch.error
        return batch.results

    def _new_schedule(self, count: int, backward: bool) -> Any:
        stage = self._stage
        # Stages that are not given the shapes send them to one another, pickled.
        ticket = torch.zeros(1, dtype=torch.float64, requires_grad=backward)
        part = PipelineStage(
            self._tickets,
            stage.index,
            stage.count,
            torch.device("cpu"),
            input_args=(ticket.detach() if stage.first else ticket,),
            output_args=(ticket,),
            group=self._group,
        )
        kind = Schedule1F1B if backward and stage.alternates(count) else ScheduleGPipe
        schedule = kind(part, count, loss_fn=(lambda ticket, _: ticket.sum()) if backward else None, scale_grads=False)
        # A schedule's first step also connects the stages, and may make extra calls. Spend it on tickets alone.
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
            with as_fault():
                for turn in stage.turns(count, backward=backward):
                    if turn.is_forward:
                        results.append(work(turn.piece, Handover()))
                    else:
                        stage.backward(turn.piece, {})
        finally:
            stage.abandon()
        return results


class _Batch:
    """The schedule asks only for the next forward or the next backward; this knows which micro-batch that is."""

    def __init__(self, stage: Stage, links: Links, turns: list[Turn], work: Work) -> None:
        self.results: list[Any] = []
        self.error: Exception | None = None
        self._stage, self._links, self._turns, self._work = stage, links, iter(turns), work
        self._in_sight = dispatching_as_now()
        self._broken = False

    def take_turn(self, ticket: int) -> int:
        """Receive, compute and send, in sight of the runtime again. Returns the ticket of what was sent."""
        turn, stage = next(self._turns), self._stage
        with self._in_sight():
            if turn.is_forward:
                received = Handover() if stage.first else self._links.receive(UP, ticket)
            else:
                received = Handover() if stage.last else self._links.receive(DOWN, ticket)
                self._links.finish(DOWN, turn.piece)
            if received is None:
                self._broken = True
            elif not self._broken:
                try:
                    return self._forward(turn, received) if turn.is_forward else self._backward(turn, received)
                except Exception as error:
                    self.error, self._broken = error, True
        return 0

    def _forward(self, turn: Turn, received: Handover) -> int:
        result = self._work(turn.piece, received)
        if self._stage.last:
            self.results.append(result)
            return 0
        return self._links.send(DOWN, turn.piece, result, crossing=turn.crosses)

    def _backward(self, turn: Turn, received: Handover) -> int:
        gradients = Handover(values=self._stage.backward(turn.piece, received.values))
        return 0 if self._stage.first else self._links.send(UP, turn.piece, gradients, crossing=turn.crosses)


class _Tickets(nn.Module):
    """The stage as the schedule sees it."""

    batch: _Batch | None = None
    has_backward = True

    def forward(self, ticket: Tensor) -> Tensor:
        size = 0 if self.batch is None else self.batch.take_turn(int(ticket))
        # The anchor gives the first stage a backward, though its own ticket needs no gradient.
        return _Exchange.apply(ticket, torch.empty(0, requires_grad=self.has_backward), self.batch, size)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, anchor: Tensor, batch: _Batch | None, size: int) -> Tensor:
        ctx.batch = batch
        return torch.full_like(ticket, size)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor, None, None, None]:
        size = 0 if ctx.batch is None else ctx.batch.take_turn(int(ticket))
        return torch.full_like(ticket, size), None, None, None
