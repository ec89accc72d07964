"""What the loop needs from whoever runs the model: one process with all of it, or a pipeline stage with a part.

Invariant: every number that a runner gives is this process's *contribution*. The loop adds them over all processes,
so a stage that has no loss returns none, and a weight held by two stages is counted by one.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from ..batches.batch import Batch, Microbatch
from ..control.controller import Controller
from ..distributed.ranks import Ranks
from ..distributed.replicas import Replicas
from ..planning.step import StepShape
from ..saving.model_part import ModelPart
from ..spec.job import Job
from .objective import Objective
from .scoring import Score

if TYPE_CHECKING:
    from .gradients import WholeGradients


class Runner(ModelPart, Protocol):
    """Constructed as ``Runner(job, controller, objective, ranks)``, after the default process group is joined.

    The loop sets the learning rates, clips, calls ``controller.step`` and ``controller.check``, and saves. ``build``
    and ``plan`` may raise a TightfitError on some processes only, provided that no other then waits for them in there.
    """

    def build(self, sample: Batch, shape: StepShape) -> None:
        """Seed, build the model and the optimizer, and attach them to the controller. ``sample`` stays as it is."""

    def plan(self, batches: Sequence[Batch], factor: float, validation: Batch | None) -> None:
        """Plan for the batches of the first steps, and later for any that is larger. The batches stay as they are."""

    def train(self, microbatches: Sequence[Microbatch], *, last: bool) -> list[Tensor]:
        """Add to ``.grad`` the gradient of each micro-batch's loss times its factor. They are those of one batch.

        Returns those scaled losses, detached. ``last`` marks the step's last batch, which is left out if it has no
        labels.
        """

    def gradients(self) -> "WholeGradients":
        """What measures and scales this process's gradients."""

    def replicas(self, warn: Callable[[str], None]) -> Replicas | None:
        """What keeps the data-parallel replicas equal, if there are several."""

    def sum_tied_gradients(self) -> None:
        """Complete the gradients of weights that several stages hold.

        Called once per set of fresh gradients, before any is read: after a step's last batch, or under AdaScale
        after each batch, whose ``.grad`` the loop then takes away.
        """

    def evaluate(self, microbatches: Sequence[Microbatch]) -> Score:
        """Score the micro-batches of one batch. The loop has set eval mode and ``no_grad``."""

    def describe(self) -> str:
        """The text that ``launch plan`` prints. Called on every process; the first one's is shown."""

    def write_plan(self, folder: Path | None) -> None:
        """Write plan.json. Called on every process, with a folder on the first only."""


MakeRunner = Callable[[Job, Controller, Objective, Ranks], Runner]
