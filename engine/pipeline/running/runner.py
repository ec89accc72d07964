"""The training loop's runner for one stage of a pipeline. Stage i is the process of rank i."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...batches.batch import Batch, Microbatch
from ...batches.iterator import Shard
from ...control.controller import Controller
from ...control.dry_run import Work
from ...distributed.ranks import Ranks
from ...planning.step import StepShape
from ...profiling.units import find_units
from ...runtime.randomness import derive_seed, generators_kept, seed_all
from ...runtime.updates import is_streamable
from ...spec.job import Job
from ...training.gradients import WholeGradients
from ...training.objective import Objective
from ...training.optimizers import build_optimizer
from ...training.scoring import Score
from ...training.whole_model import build_model
from ..cutting.cutter import Cutter
from ..layout import Layout
from ..partial.absent import stored_bytes
from ..partial.cut import Handover
from ..partial.module_hooks import ModuleHooks
from .dry_run import dry_run
from .links import Links
from .plan import describe_plan, gather_plan
from .schedule import LoneSchedule, Schedule
from .stage import Stage
from .tied import TiedWeights


class PipelineRunner:
    model: nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(self, job: Job, controller: Controller, objective: Objective, ranks: Ranks) -> None:
        self._job, self._controller, self._objective, self._ranks = job, controller, objective, ranks
        self.shard = Shard(job.accumulate)

    def build(self, sample: Batch, shape: StepShape) -> None:
        job, controller, ranks = self._job, self._controller, self._ranks
        with ranks.together():
            self.model = build_model(job, controller)
            with generators_kept(controller.device):
                first = self._copier(sample.split(job.microbatches)[0])
                controller.initialize(self.model, lambda: self._loss(1.0, first()))
            hooks = ModuleHooks([unit.modules for unit in find_units(self.model)])
            layout = asdict(self._cut(hooks, sample)) if ranks.first else {}
        self._layout = Layout(**ranks.gather(layout)[0])
        with controller.managed():
            self._stage = Stage(self.model, hooks, self._layout, ranks.rank, job.memory.strategy, controller.device)
        self._schedule = (
            Schedule(self._stage, Links(ranks, controller)) if ranks.size > 1 else LoneSchedule(self._stage)
        )
        self._tied = TiedWeights(self.model, self._layout, ranks.rank)
        self._held = self._held_tensors()
        self.optimizer = build_optimizer(job, self.model, self.holds)
        controller.attach(self._held, self.optimizer, shape, job.name, whole_peak=self._layout.ordinary_peak)
        if not ranks.first:  # with one seed, layers of one shape would draw the same dropout masks on every stage
            seed_all(derive_seed(job.seed, "stage", ranks.rank))

    def plan(self, batches: Sequence[Batch], factor: float, validation: Batch | None) -> None:
        # The largest in samples, in bytes and in length: mostly one batch.
        largest = {max(range(len(batches)), key=lambda i: batches[i].dimensions[axis]) for axis in range(3)}
        dry_runs = [self._dry_run(batches[index], factor) for index in self._ranks.gather(sorted(largest))[0]]
        self._controller.plan(Work(dry_runs), leaves_no_mark=True)

    def train(self, microbatches: Sequence[Microbatch], *, last: bool) -> list[Tensor]:
        stage = self._stage

        def work(index: int, received: Handover) -> Handover | Tensor:
            piece, factor = microbatches[index]
            loss, recompute = partial(self._loss, factor), stage.recomputes(index, len(microbatches))
            with stage.batch_norm.counting():
                return stage.forward(index, loss, self._copier(piece), received, recompute=recompute)

        with self._ranks.together(), self._controller.managed():
            losses = self._schedule.run(len(microbatches), work, backward=True)
            stage.batch_norm.commit()
            if is_streamable(self.optimizer):  # these are given dense gradients under every strategy
                for weight in self._held.parameters():
                    if weight.grad is not None and weight.grad.is_sparse:
                        weight.grad = weight.grad.to_dense()
        return losses

    def gradients(self) -> WholeGradients:
        return WholeGradients(self, self._controller)

    def replicas(self, warn: Callable[[str], None]) -> None:
        """A pipeline is one replica."""

    def sum_tied_gradients(self) -> None:
        with self._controller.managed(), self._controller.without_refusal():
            self._tied.sum_gradients()

    def evaluate(self, microbatches: Sequence[Microbatch]) -> Score:
        def work(index: int, received: Handover) -> Any:
            piece, factor = microbatches[index]
            return self._stage.infer(partial(self._score, factor), self._copier(piece), received)

        with self._ranks.together(), self._controller.unplanned():
            scores = self._schedule.run(len(microbatches), work, backward=False)
        return sum(scores, Score())

    def holds(self, name: str) -> bool:
        return self._ranks.rank in self._layout.holders_of(name)

    def owns(self, name: str) -> bool:
        return self._ranks.rank == self._layout.holders_of(name)[0]

    def describe(self) -> str:
        return describe_plan(self._job.name, self._gather_plan())

    def write_plan(self, folder: Path | None) -> None:
        plan = self._gather_plan()
        if folder is not None:
            (folder / "plan.json").write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")

    def _cut(self, hooks: ModuleHooks, sample: Batch) -> Layout:
        job, pieces = self._job, sample.split(self._job.microbatches)
        scale = _copies_per_weight(job, self._controller.device)
        units, controller = find_units(self.model), self._controller
        with self._controller.managed():
            loss = partial(self._loss, 1.0)
            cutter = Cutter(
                self.model, units, hooks, loss, pieces, controller.device, lambda: controller.limits.is_by_shapes
            )
            return cutter.layout(job.memory, self._ranks.size, len(pieces), scale, job.command == "plan")

    def _held_tensors(self) -> nn.Module:
        held = nn.Module()
        for index, (name, weight) in enumerate(self.model.named_parameters()):
            if self.holds(name):
                held.register_parameter(f"weight{index}", weight)
        for index, (name, buffer) in enumerate(self.model.named_buffers()):
            if self.holds(name):
                held.register_buffer(f"buffer{index}", buffer)
        return nn.ModuleDict({f"stage {self._ranks.rank}": held})  # the name that a refusal gives it

    def _dry_run(self, batch: Batch, factor: float) -> Callable[[], Tensor]:
        """Get a real micro-batch to each stage, so that each can then run a batch alone."""
        pieces = batch.split(self._job.microbatches)
        loss, data, arrived = partial(self._loss, factor), self._copier(pieces[0]), []

        def work(_: int, received: Handover) -> Any:
            arrived.append(received)
            return None if self._stage.last else self._stage.infer(loss, data, received.detached(copy=True))

        with self._ranks.together(), self._controller.managed(), self._stage.snapshot().visited():
            self._schedule.run(1, work, backward=False)
        return partial(dry_run, self._stage, len(pieces), loss, data, arrived[0])

    def _copier(self, piece: Batch) -> Callable[[], Any]:
        """Micro-batches are views of one tensor, and a model that wrote to one would spoil the others' backward."""
        return lambda: piece.to(self._controller.device).clone().data

    def _loss(self, factor: float, data: Any) -> Tensor:
        with self._objective.autocast():
            return self._objective.loss(self._objective.output(self.model, data), data, factor)

    def _score(self, factor: float, data: Any) -> Score:
        with self._objective.autocast():
            return self._objective.score(self._objective.output(self.model, data), data, factor)

    def _gather_plan(self) -> dict[str, Any]:
        weight_bytes = sum(map(stored_bytes, self._held.parameters()))
        return gather_plan(self._job, self._layout, self._ranks, self._controller.report.usage(), weight_bytes)


def _copies_per_weight(job: Job, device: torch.device) -> float:
    """The weight, its gradient, and whatever the job's optimizer keeps of the same size."""
    weight = nn.Parameter(torch.zeros(4, 4, device=device))
    weight.grad = torch.zeros_like(weight)
    optimizer = job.optimizer([weight])
    optimizer.step()
    return 2 + sum(isinstance(v, Tensor) and v.shape == weight.shape for v in optimizer.state[weight].values())
