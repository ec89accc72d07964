"""A job's data, model and plan, made ready in the same way for training, planning and measuring."""

import contextlib
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..adascale.gain import GainEstimator
from ..batches.batch import Batch, Dimensions, Microbatch, growth
from ..batches.iterator import BatchIterator, Position, Shard
from ..batches.loading import Reader, split_data
from ..control.controller import Controller
from ..control.plans import COUNTED_STEPS
from ..data.info import DataInfo, data_info
from ..distributed.ranks import Ranks
from ..memory.process import shed_library_pages
from ..memory.select import name_for_process
from ..models.assembly import assemble, load_data
from ..planning.step import StepShape
from ..runtime.randomness import derive_seed, generators_kept, seed_all
from ..saving.weights import load_weights
from ..spec.errors import ConfigError, Unsupported, as_fault
from ..spec.job import Job
from ..spec.progress import stage
from ..tasks.catalog import require_own_loss, task_for
from ..tasks.task import Task
from .console import Console, describe_weights
from .loggers.tracker import Tracker
from .loss_scale import LossScale
from .metrics import Metrics
from .objective import Objective
from .runner import MakeRunner
from .scoring import evaluating
from .signals import Interrupted, Signals
from .state import RunState


class Session:
    """``cleanup`` receives whatever must be closed when the job ends."""

    def __init__(
        self,
        job: Job,
        controller: Controller,
        ranks: Ranks,
        console: Console,
        signals: Signals,
        cleanup: contextlib.ExitStack,
        make_runner: MakeRunner,
    ) -> None:
        self.job, self.controller, self.ranks = job, controller, ranks
        self.console, self.signals, self.cleanup = console, signals, cleanup
        # Each torchrun agent's launcher makes a folder of its own; the first process's is the run's.
        self.folder = Path(ranks.gather(str(job.folder.absolute()))[0])
        self.state = RunState(loss_scale=LossScale() if job.precision == "fp16" else None)
        self._planned: set[Dimensions] = set()
        with ranks.together():
            self.tracker = Tracker(job, self.folder if ranks.first else None, console.warn)
            criterion = job.loss()
            if isinstance(criterion, torch.nn.Module):
                criterion.to(controller.device)  # it may hold class weights
            seed_all(job.seed)  # for a data target that splits at random
            with stage("Reading the data"):
                train, val = split_data(load_data(job), console.warn)
            val = train if val is None and job.command == "eval" else val
            if val is None:
                _refuse_keys_of_validation(job)
            self.info = data_info(train)
            self.task = task_for(self.info)
            self.task.generate_by(job.generation)
            require_own_loss(self.task, criterion)
            self.metrics = Metrics(job.metrics, self.task, controller, ranks)
            if self.metrics.has_rouge:
                _prepare_to_generate(job, self.task)
        if self.info.summary:
            console.say(self.info.summary)
        # Only the first process of a pipeline runs the whole model, while it looks for the cuts.
        watches = ranks.first or job.memory.strategy.name != "gpipe"
        self.objective = Objective(criterion, job.precision, controller.device, watches, self.task)
        self.objective.on_predictions = self.metrics.update if self.metrics.needs_predictions else None
        # A reference is the model as training built it, so saved weights are loaded only once it is measured.
        model = partial(make_model, replace(job, weights=None) if self.task.has_reference else job, self.info)
        self.runner = make_runner(replace(job, model=model), controller, self.objective, ranks)
        self.train = Reader(train, job.batch_size, job.seed, job.shuffle)
        self.val = None if val is None else Reader(val, job.batch_size, derive_seed(job.seed, "val"), shuffle=False)
        shed_library_pages()

    @property
    def is_pipeline(self) -> bool:
        return self.ranks.size > self.runner.shard.replicas

    def sum_over_replicas(self, values: list[float]) -> list[float]:
        """For counts of the data. Of a pipeline's stages, only the first computes on its own batches."""
        return self.ranks.sum([0.0] * len(values) if self.is_pipeline and not self.ranks.first else values)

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
        whole = (
            job.clip_norm is not None
            or job.precision == "fp16"
            or job.adascale is not None
            or job.nproc > 1
            or shard.replicas > 1
        )
        copies = 2 if job.adascale is not None and job.accumulate > 1 else 1
        with self.ranks.together(), stage("Loading the model"):
            self.runner.build(sample, StepShape(job.accumulate * job.microbatches, whole, copies, updates))
        if self.job.command == "train":
            self.console.say(describe_weights(self.runner.model))
        if shard.replica:
            seed_all(derive_seed(job.seed, "replica", shard.replica))  # or all would draw the same dropout masks
        if job.adascale is not None:
            groups = len(self.runner.optimizer.param_groups)
            self.state.estimator = GainEstimator(groups, shard.width, job.adascale.scale, job.adascale.smoothing)
        if self.is_pipeline:
            own = self.objective.reduction
            self.objective.reduction = replace(own, **self.ranks.gather(own.outline())[0])
        self.stop_if_signalled()

    def plan(self, batches: Sequence[Batch], validation: Sequence[Batch] = ()) -> None:
        """Plan for the batches, unless the plan that there is covers them. Every process calls it."""
        all_dimensions = [batch.dimensions for batch in batches]
        if self.is_pipeline:  # Only the first stage's batches are computed on, and random crops may differ in size.
            all_dimensions = self.ranks.gather(all_dimensions)[0]
        growths = [growth(dimensions, self._planned) for dimensions in all_dimensions]
        places = [place for place, factor in enumerate(growths) if factor > 1]
        if places and self._planned and self._covers(max(growths)):
            places = []
        larger = [batches[min(place, len(batches) - 1)] for place in places]
        unlike = next((batch for batch in validation if growth(batch.dimensions, all_dimensions) > 1), None)
        with self.ranks.together():
            if larger:
                with stage("Planning"), as_fault(), generators_kept(self.controller.device):
                    self.runner.plan(larger, self.state.loss_factor / self.runner.shard.width, unlike)
                self._planned |= {all_dimensions[place] for place in places}

    def plan_run(self, batches: list[Batch], steps: int | None) -> None:
        """Plan for a run's first batches and, where the data knows it, for the largest that ``steps`` steps can bring.

        The run is then traced once, and a budget that is too small for it or for its validation is refused now.
        A share is of the first steps.
        """
        validation: list[Batch] = []
        with self.ranks.together():
            if self.job.memory.budget.share is None:
                reach = None if steps is None else steps * self.runner.shard.width
                batches = batches + self.train.largest_batch(reach)
                validation = [] if self.val is None else self.val.largest_batch()
        self.plan(batches, validation)
        is_divided = self.job.microbatches * self.runner.shard.width > 1
        with self.ranks.together(), as_fault(), generators_kept(self.controller.device):
            # With no dry run, nothing has shown yet how the loss counts its labels, which the first step must know.
            if is_divided and self.objective.is_watching and not self.is_pipeline:
                with evaluating(self.runner.model):
                    self.runner.evaluate([Microbatch(batches[0].split(self.job.microbatches)[0].clone(), 1.0)])
                self.metrics.reset()
        if is_divided and self.objective.reduction.is_guessed:
            self.console.warn(
                "The loss makes its targets in a way that cannot be followed, so the parts of a step are weighted by "
                "the labels in the batch, or by samples. If it counts others, make its targets in the collate function."
            )

    def build_from_start(self, updates: bool = True) -> list[Batch]:
        """Returns the batches of the first steps."""
        batches = self.first_batches(self.iterator(Position()))
        self.build(batches[0], updates)
        return batches

    def write_plan(self) -> None:
        self.runner.write_plan(self.folder if self.ranks.first else None)

    def signalled(self) -> int:
        """The signal that any process has received, or 0."""
        return int(self.ranks.max([self.signals.received])[0])

    def stop_if_signalled(self, first: Callable[[], None] = lambda: None) -> None:
        if number := self.signalled():
            first()
            self.ranks.raise_together(Interrupted(f"Stopped by {signal.Signals(number).name}.", number))

    def _covers(self, factor: float) -> bool:
        """The stages of a pipeline plan together or not at all."""
        is_short = not self.controller.covers(factor)
        return not (self.ranks.max([is_short])[0] if self.is_pipeline else is_short)


def for_this_process(job: Job, ranks: Ranks) -> Job:
    """One of several processes takes its own GPU, and only its part of what ``budget=auto`` finds free."""
    if ranks.size == 1:
        return job
    device = name_for_process(job.memory.device, ranks.local_rank, ranks.local_size)
    return replace(job, memory=replace(job.memory, device=device, local_processes=ranks.local_size))


def make_model(job: Job, info: DataInfo) -> torch.nn.Module:
    model = assemble(job, info)
    if job.weights is not None:
        load_weights(job.weights, model)
    return model


def _prepare_to_generate(job: Job, task: Task) -> None:
    if job.memory.strategy.name == "gpipe":
        raise Unsupported("metrics=[rouge] generates text, which a pipeline cannot. Remove it, or use strategy=auto.")
    _ = task.tokenizer  # loaded now, so that the plan counts its memory


def _refuse_keys_of_validation(job: Job) -> None:
    for key in ("metrics", "eval_every", "keep_best", "patience"):
        if getattr(job, key):
            raise ConfigError(
                f"{key} needs a validation set, and data has none. Set data.val_fraction or data.val_path, have your "
                f"own data return `val` beside `train`, or remove {key}."
            )


def _too_little_data(job: Job, shard: Shard) -> str:
    if shard.replica == 0:
        return "data has no training samples. Check the data option's path and settings."
    return (
        f"data has too few samples to give each of {shard.replicas} processes a batch of {job.batch_size}. "
        "Lower batch_size or nproc."
    )
