"""A job's data, model and plan, made ready in the same way for training, planning and measuring."""

import contextlib
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..adascale.gain import GainEstimator
from ..batches.batch import Batch, Dimensions, growth
from ..batches.iterator import BatchIterator, Position, Shard
from ..batches.loading import Reader, split_data
from ..control.fitter import COUNTED_STEPS, Fitter, StepShape
from ..data.info import data_info
from ..distributed.ranks import Ranks
from ..memory.process import shed_library_pages
from ..memory.select import name_for_process
from ..models.assembly import assemble, load_data
from ..runtime.randomness import derive_seed, generators_kept, seed_all
from ..spec.errors import ConfigError
from ..spec.job import Job
from .console import Console
from .loss_scale import LossScale
from .objective import Objective
from .runner import MakeRunner
from .signals import Interrupted, Signals
from .state import RunState


class Session:
    """``cleanup`` receives whatever must be closed when the job ends."""

    def __init__(
        self,
        job: Job,
        fitter: Fitter,
        ranks: Ranks,
        console: Console,
        signals: Signals,
        cleanup: contextlib.ExitStack,
        make_runner: MakeRunner,
    ) -> None:
        self.job, self.fitter, self.ranks = job, fitter, ranks
        self.console, self.signals, self.cleanup = console, signals, cleanup
        # Each torchrun agent's launcher makes a folder of its own; the first process's is the run's.
        self.folder = Path(ranks.gather(str(job.folder.absolute()))[0])
        self.state = RunState(loss_scale=LossScale() if job.precision == "fp16" else None)
        self._planned: set[Dimensions] = set()
        with ranks.together():
            criterion = job.loss()
            if isinstance(criterion, torch.nn.Module):
                criterion.to(fitter.device)  # it may hold class weights
            seed_all(job.seed)  # for a data target that splits at random
            train, val = split_data(load_data(job), console.warn)
        self.info = data_info(train)
        if self.info.summary:
            console.say(self.info.summary)
        # Only the first process of a pipeline runs the whole model, while it looks for the cuts.
        watches = ranks.first or job.memory.strategy.name != "gpipe"
        self.objective = Objective(criterion, job.precision, fitter.device, watches)
        self.runner = make_runner(replace(job, model=partial(assemble, job, self.info)), fitter, self.objective, ranks)
        self.train = Reader(train, job.batch_size, job.seed, job.shuffle)
        self.val = None if val is None else Reader(val, job.batch_size, derive_seed(job.seed, "val"), shuffle=False)
        shed_library_pages()

    @property
    def is_pipeline(self) -> bool:
        return self.ranks.size > self.runner.shard.replicas

    def iterator(self, start: Position, workers: int = 0) -> BatchIterator:
        return BatchIterator(self.train, self.runner.shard, workers, start)

    def first_batches(self, iterator: BatchIterator) -> list[Batch]:
        with self.ranks.together():
            batches = iterator.peek(COUNTED_STEPS)
            if not batches:
                raise ConfigError(_too_little_data(self.job, self.runner.shard))
        return batches

    def build(self, sample: Batch, updates: bool = True) -> None:
        job, shard = self.job, self.runner.shard
        whole = job.clip_norm is not None or job.precision == "fp16" or job.adascale is not None or shard.replicas > 1
        copies = 2 if job.adascale is not None and job.accumulate > 1 else 1
        with self.ranks.together(), self.train.lent([sample]) as (spare,):
            self.runner.build(spare, StepShape(job.accumulate * job.microbatches, whole, copies, updates))
        if shard.replica:
            seed_all(derive_seed(job.seed, "replica", shard.replica))  # or all would draw the same dropout masks
        if job.adascale is not None:
            groups = len(self.runner.optimizer.param_groups)
            self.state.estimator = GainEstimator(groups, shard.width, job.adascale.scale, job.adascale.smoothing)
        if self.is_pipeline:
            own = self.objective.reduction
            self.objective.reduction = replace(own, **self.ranks.gather(own.outline())[0])
        self.stop_if_signalled()

    def plan(self, batches: Sequence[Batch]) -> None:
        """Plan for the batches, unless each is within one that has been planned for. Every process calls it."""
        all_dimensions = [batch.dimensions for batch in batches]
        if self.is_pipeline:  # Only the first stage's batches are computed on, and random crops may differ in size.
            all_dimensions = self.ranks.gather(all_dimensions)[0]
        places = [place for place, dimensions in enumerate(all_dimensions) if growth(dimensions, self._planned) > 1]
        larger = [batches[min(place, len(batches) - 1)] for place in places]
        with self.ranks.together():
            if larger:
                with generators_kept(self.fitter.device), self.train.lent(larger) as spares:
                    self.runner.plan(spares, self.state.loss_factor / self.runner.shard.width)
                self._planned |= {all_dimensions[place] for place in places}

    def build_and_plan(self, updates: bool = True) -> None:
        batches = self.first_batches(self.iterator(Position()))
        self.build(batches[0], updates)
        self.plan(batches)

    def write_plan(self, picture: bool = False) -> None:
        self.runner.write_plan(self.folder if self.ranks.first else None, picture=picture)

    def signalled(self) -> int:
        """The signal that any process has received, or 0."""
        return int(self.ranks.max([self.signals.received])[0])

    def stop_if_signalled(self, first: Callable[[], None] = lambda: None) -> None:
        if number := self.signalled():
            first()
            self.ranks.raise_together(Interrupted(f"Stopped by {signal.Signals(number).name}.", number))


def for_this_process(job: Job, ranks: Ranks) -> Job:
    """One of several processes takes its own GPU, and only its part of what ``budget=auto`` finds free."""
    if ranks.size == 1:
        return job
    device = name_for_process(job.memory.device, ranks.local_rank, ranks.local_size)
    return replace(job, memory=replace(job.memory, device=device, local_processes=ranks.local_size))


def _too_little_data(job: Job, shard: Shard) -> str:
    if shard.replica == 0:
        return "data has no training samples. Check the data option's path and settings."
    return (
        f"data has too few samples to give each of {shard.replicas} processes a batch of {job.batch_size}. "
        "Lower batch_size or nproc."
    )
