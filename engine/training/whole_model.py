"""The runner of a process that has the whole model: alone, or as one data-parallel replica."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..batches.batch import Batch
from ..batches.iterator import Shard
from ..control.fitter import Fitter, StepShape
from ..distributed.buckets import connect
from ..distributed.ranks import Ranks
from ..runtime.randomness import seed_all
from ..spec.errors import ConfigError
from ..spec.job import Job
from .objective import Objective, Score


def build_model(job: Job, fitter: Fitter) -> nn.Module:
    """The job's model, from its seed and ready to train."""

    def checked() -> nn.Module:
        model = job.model()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model returned a {type(model).__name__}. Its _target_ must return an nn.Module.")
        return model

    seed_all(job.seed)
    model = fitter.build(checked)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("model has no parameter that requires a gradient, so there is nothing to train.")
    # from_pretrained returns a model in eval mode. One that has only parts in it, such as frozen norms, means it.
    return model if model.training else model.train()


class WholeModelRunner:
    model: nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(self, job: Job, fitter: Fitter, objective: Objective, ranks: Ranks) -> None:
        self._job, self._fitter, self._objective = job, fitter, objective
        self.shard = Shard(job.accumulate, ranks.rank, ranks.size)
        if ranks.size > 1:
            connect(fitter.device)

    def build(self, sample: Batch, shape: StepShape) -> None:
        self.model = build_model(self._job, self._fitter)
        self.optimizer = self._job.optimizer([p for p in self.model.parameters() if p.requires_grad])
        self._fitter.attach(self.model, self.optimizer, shape)

    def plan(self, batches: Sequence[Batch], factor: float) -> None:
        forwards = [forward for batch in batches for forward in self._forwards(batch, factor)]
        sizes = [piece.nbytes for batch in batches for piece in batch.split(self._job.microbatches)]
        self._fitter.plan(forwards, sizes, self._job.name)

    def train(self, batch: Batch, factor: float, *, last: bool) -> list[Tensor]:
        forwards = self._forwards(batch, factor)
        return [self._fitter.backward(forward, last=last and forward is forwards[-1]) for forward in forwards]

    def sum_tied_gradients(self) -> None:
        """Autograd has done so."""

    def evaluate(self, batch: Batch) -> Score:
        score = Score()
        for piece, share in batch.shares(self._job.microbatches):
            with self._fitter.managed(), self._objective.autocast():
                data = piece.to(self._fitter.device).data
                score += self._objective.score(self._objective.output(self.model, data), data, share * batch.samples)
        return score

    def holds(self, name: str) -> bool:
        return True

    def owns(self, name: str) -> bool:
        return True

    def describe(self) -> str:
        return self._fitter.describe()

    def write_plan(self, folder: Path | None, *, picture: bool) -> None:
        if folder is not None:
            self._fitter.write_plan(folder, picture=picture)

    def _forwards(self, batch: Batch, factor: float) -> list[Callable[[], Tensor]]:
        return [partial(self._loss, piece, factor * share) for piece, share in batch.shares(self._job.microbatches)]

    def _loss(self, piece: Batch, factor: float) -> Tensor:
        """Only the loss leaves here: logits that stayed referenced could not be freed during backward."""
        data = piece.to(self._fitter.device).data
        with self._objective.autocast():
            return self._objective.loss(self._objective.output(self.model, data), data, factor)
