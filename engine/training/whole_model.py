"""The runner of a process that has the whole model: alone, or as one data-parallel replica."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..batches.batch import Batch, Microbatch
from ..batches.containers import tensors_in
from ..batches.iterator import Shard
from ..compat.compiler import allow_graphs
from ..control.controller import Controller
from ..control.dry_run import Work
from ..distributed.buckets import connect
from ..distributed.ranks import Ranks
from ..distributed.reducing.all_reduce import AllReducer
from ..distributed.reducing.reducer import BucketReducer
from ..distributed.replicas import Replicas
from ..planning.step import StepShape
from ..profiling.units import find_units
from ..runtime.randomness import seed_all
from ..spec.errors import ConfigError
from ..spec.job import Job
from .gradients import WholeGradients
from .objective import Objective
from .optimizers import build_optimizer
from .scoring import Score, evaluating

# Blocks of one class share their code, which has a graph for each width, for validation, and for shapes that vary.
_GRAPHS_PER_BLOCK = 4


def build_model(job: Job, controller: Controller) -> nn.Module:
    """The job's model, from its seed and ready to train."""
    seed_all(job.seed)
    with controller.limits.tiers.sizing_the_model():
        model = controller.build(job.model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("model has no parameter that requires a gradient, so there is nothing to train.")
    if job.compile:
        _compile_blocks(model)
    return model


def _compile_blocks(model: nn.Module) -> None:
    """A lone layer has nothing to fuse, and the logits of an output layer that is left alone can run in tiles."""
    modules = [module for unit in find_units(model) for module in unit.modules]
    blocks = [module for module in modules if next(module.children(), None) is not None] or [model]
    allow_graphs(_GRAPHS_PER_BLOCK * len(blocks))
    for block in blocks:
        block.compile()


class WholeModelRunner:
    model: nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(self, job: Job, controller: Controller, objective: Objective, ranks: Ranks) -> None:
        self._job, self._controller, self._objective = job, controller, objective
        self._ranks = ranks
        self._reducer: BucketReducer | None = None
        self.shard = Shard(job.accumulate, ranks.rank, ranks.size)
        if ranks.size > 1:
            connect(controller.device)

    def build(self, sample: Batch, shape: StepShape) -> None:
        self.model = build_model(self._job, self._controller)
        self._controller.initialize(
            self.model, lambda: self._loss(sample.split(self._job.microbatches)[0].clone(), 1.0)
        )
        self.optimizer = build_optimizer(self._job, self.model)
        self._controller.attach(self.model, self.optimizer, shape, self._job.name)
        self._controller.reducer = self._reducer = self._make_reducer()

    def plan(self, batches: Sequence[Batch], factor: float, validation: Batch | None) -> None:
        pieces = [piece for batch in batches for piece in batch.split(self._job.microbatches)]
        forwards = [partial(self._loss, piece, factor) for piece in pieces]
        objective, validate = self._objective, partial(self._validate, validation) if validation else None
        work = Work(
            forwards,
            [piece.nbytes for piece in pieces],
            validate,
            lambda: objective.reduction,
            partial(_unshare, pieces),
        )
        if (reduction := self._controller.plan(work)) and objective.is_watching:
            objective.reduction, objective.is_watching = reduction, False

    def train(self, microbatches: Sequence[Microbatch], *, last: bool) -> list[Tensor]:
        terms = []
        for number, (piece, factor) in enumerate(microbatches, 1):
            is_final = number == len(microbatches)
            with self._reducer.around_pass(is_final) if self._reducer else nullcontext():
                forward = partial(self._loss, piece, factor)
                terms.append(self._controller.backward(forward, last=last and is_final, size=piece.nbytes))
        return terms

    def gradients(self) -> WholeGradients:
        return WholeGradients(self, self._controller)

    def replicas(self, warn: Callable[[str], None]) -> Replicas | None:
        return Replicas(self.model, self._controller, self._ranks, warn, self._reducer) if self._reducer else None

    def sum_tied_gradients(self) -> None:
        """Autograd has done so."""

    def evaluate(self, microbatches: Sequence[Microbatch]) -> Score:
        score = Score()
        for piece, factor in microbatches:
            with self._controller.unplanned(), self._objective.autocast():
                data = piece.to(self._controller.device).data
                score += self._objective.score(self._objective.output(self.model, data), data, factor)
        return score

    def holds(self, name: str) -> bool:
        return True

    def owns(self, name: str) -> bool:
        return True

    def describe(self) -> str:
        return self._controller.report.describe()

    def write_plan(self, folder: Path | None) -> None:
        if folder is not None:
            self._controller.report.write_plan(folder)

    def _validate(self, batch: Batch) -> None:
        with evaluating(self.model):
            self.evaluate([Microbatch(piece, 1.0) for piece in batch.split(self._job.microbatches)])

    def _make_reducer(self) -> BucketReducer | None:
        if self._ranks.size == 1:
            return None
        # AdaScale measures each batch's gradient after its backward, which must still be this process's own.
        return AllReducer(self.model, self._controller, self._ranks, overlaps=self._job.adascale is None)

    def _loss(self, piece: Batch, factor: float) -> Tensor:
        """Only the loss leaves here: logits that stayed referenced could not be freed during backward."""
        data = piece.to(self._controller.device).data
        with self._objective.autocast():
            return self._objective.loss(self._objective.output(self.model, data), data, factor)


def _unshare(batches: Sequence[Batch]) -> None:
    """A loader's workers hand batches over in shared memory, which a dry run may not write to as a model may."""
    for tensor in (tensor for batch in batches for tensor in tensors_in(batch.data)):
        if tensor.is_cpu and tensor.layout is torch.strided and tensor.is_shared():
            tensor.data = tensor.detach().clone()
