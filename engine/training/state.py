"""Where a run stands between two steps, apart from its tensors."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from ..adascale.gain import GainEstimator
from ..batches.iterator import Position
from ..saving.plain_state import Marks
from ..saving.snapshot import Origin
from .loss_scale import LossScale


@dataclass
class RunState:
    step: int = 0
    schedule_step: float = 0.0  # scale-invariant steps under AdaScale, and otherwise the step
    position: Position = field(default_factory=Position)
    loss: float | None = None
    bad_losses: int = 0  # steps in a row whose loss was not finite
    loss_scale: LossScale | None = None
    estimator: GainEstimator | None = None
    validation: dict[str, Any] = field(default_factory=dict)  # plain JSON, such as the best metric so far
    logger_run: str | None = None  # the logger's name for this run, so that a resume continues it
    # Not loaded: a resume builds the job again.
    origin: Origin | None = None
    built_loss: Marks = field(default_factory=dict)
    data_checksum: int | None = None  # of the run's first batches

    @property
    def loss_factor(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.value

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "schedule_step": self.schedule_step,
            "position": list(self.position),
            "loss": self.loss,
            "bad_losses": self.bad_losses,
            "loss_scale": None if self.loss_scale is None else asdict(self.loss_scale),
            "adascale": None if self.estimator is None else self.estimator.state_dict(),
            "validation": deepcopy(self.validation),
            "logger_run": self.logger_run,
        }

    def load(self, saved: dict[str, Any]) -> None:
        """The job's own settings win over the saved ones: only what training has learned is taken."""
        self.step, self.schedule_step = saved["step"], saved["schedule_step"]
        self.position, self.loss, self.bad_losses = Position(*saved["position"]), saved["loss"], saved["bad_losses"]
        self.validation, self.logger_run = deepcopy(saved.get("validation", {})), saved.get("logger_run")
        if self.loss_scale is not None and saved["loss_scale"] is not None:
            self.loss_scale = LossScale(**saved["loss_scale"])
        if self.estimator is not None and saved["adascale"] is not None:
            scale, smoothing = self.estimator.scale, self.estimator.smoothing
            self.estimator.load_state_dict(saved["adascale"])
            self.estimator.set_scale(scale)
            self.estimator.smoothing = smoothing
