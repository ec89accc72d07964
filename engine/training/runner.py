"""What the loop needs from whoever runs the model: one process with all of it, or a pipeline stage with a part.

Invariant: every figure that a runner gives is this process's *contribution*. The loop adds them over all processes,
so a stage that has no loss returns none, and a weight held by two stages is counted by one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from ..fitter import Fitter, StepShape
from ..job import Job
from .batch import Batch
from .feed import Deal
from .objective import Objective, Score
from .ranks import Ranks
from .whole_model import WholeModelRunner


class Runner(Protocol):
    """Constructed as ``Runner(job, fitter, objective, ranks)``, after the default process group is joined.

    The loop sets the learning rates, clips, calls ``fitter.step`` and ``fitter.check``, and saves. ``build`` and
    ``plan`` may raise a TightfitError on some processes only, provided that no other then waits for them in there.
    """

    model: nn.Module  # the whole unwrapped model, with its names and ties; tensors not held here may be empty
    optimizer: torch.optim.Optimizer  # over the trainable parameters held here, with equally many groups everywhere
    deal: Deal  # set by the constructor: this process's data-parallel replica, whose stages all get the same batches

    def build(self, sample: Batch, shape: StepShape) -> None:
        """Seed, build the model and the optimizer, and attach them to the fitter. ``sample`` is a spare batch."""

    def plan(self, batches: Sequence[Batch], factor: float) -> None:
        """Plan for these spare batches: those of the first steps, and later any that is larger than them all."""

    def train(self, batch: Batch, factor: float, *, last: bool) -> list[Tensor]:
        """Add the gradient of ``factor`` times the batch's mean loss to ``.grad``, by micro-batches.

        Returns detached terms that add up to that scaled loss. ``last`` marks the step's last batch.
        """

    def sum_tied_gradients(self) -> None:
        """Complete the gradients of weights that several stages hold.

        Called once per set of fresh gradients, before any is read: after a step's last batch, or under AdaScale
        after each batch, whose ``.grad`` the loop then takes away.
        """

    def evaluate(self, batch: Batch) -> Score:
        """Score one batch by micro-batches. The loop has set eval mode and ``no_grad``."""

    def holds(self, name: str) -> bool:
        """Whether this process computes with the parameter or buffer, and so must load it on resuming."""

    def owns(self, name: str) -> bool:
        """Whether this is the one process of its replica that saves the tensor and counts its gradient in norms.

        A tied tensor is asked for under its first name, here and in ``holds``.
        """

    def describe(self) -> str:
        """The text that ``launch plan`` prints. Called on every process; the first one's is shown."""

    def write_plan(self, folder: Path | None, *, picture: bool) -> None:
        """Write plan.json. Called on every process, with a folder on the first only."""


def choose_runner(job: Job, fitter: Fitter, objective: Objective, ranks: Ranks) -> Runner:
    if job.memory.strategy.name == "gpipe":
        # Imported late: torch.distributed.pipelining would raise the floor of every other job.
        from ..pipeline.runner import PipelineRunner

        return PipelineRunner(job, fitter, objective, ranks)
    return WholeModelRunner(job, fitter, objective, ranks)
