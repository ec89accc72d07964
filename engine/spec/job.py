"""One job, as the launcher hands it to the engine: checked values and factories, with no Hydra and no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import checks
from .checks import flag, optional, whole
from .keys import key, with_tuples
from .options import MemoryOptions


@dataclass(frozen=True)
class AdaScaleOptions:
    scale: float | None = None
    smoothing: float | None = None


@dataclass(frozen=True)
class BenchOptions:
    dry_run: int = key(2, whole(0))  # repetitions discarded
    n_reps: int = key(5, whole(1))  # repetitions measured
    n_inputs: int = key(1, whole(1))  # different batches measured
    optimizer_step: bool = key(False, flag)  # time the optimizer step too


def _steps_or_time(value: int | str) -> int | timedelta:
    return value if isinstance(value, int) else timedelta(seconds=checks.duration("save_every", value))


@dataclass(frozen=True)
class Job:
    command: str  # train, plan, bench or eval
    folder: Path
    name: str  # the model option's name, for printouts
    model: Callable[[], Any]  # -> nn.Module
    data: Callable[[], Any]  # -> a Dataset, or a mapping with train and optionally val
    optimizer: Callable[[Any], Any]  # parameters -> torch.optim.Optimizer
    scheduler: Callable[[], Callable[[int, int], float]]  # -> f(step, total steps), a factor on the rate
    loss: Callable[[], Any]  # -> f(output, target)
    adapter: Callable[[], Callable[[Any], Any]] | None = None  # -> f(model), the model with its adapter
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    adascale: AdaScaleOptions | None = None
    bench: BenchOptions = field(default_factory=BenchOptions)
    weights: Path | None = None  # eval: the folder of weights to score
    # In these two, a key whose value comes from the environment has its ${oc.env:...} in the place of the value.
    arguments: dict[str, Any] = field(default_factory=dict)  # of the factories, by key, for a resume to compare
    config: dict[str, Any] = field(default_factory=dict)  # every key with its value, for the logger
    from_environment: dict[str, str] = field(default_factory=dict)  # for each such key, a few bits of a hash

    batch_size: int = key(8, whole(1))  # samples per batch on each data-parallel process
    microbatches: int = key(1, whole(1))  # pieces that a batch is split into
    accumulate: int = key(1, whole(1))  # batches per optimizer step
    steps: int | None = key(None, optional(whole(1)))  # wins over epochs; 100 when both are None
    epochs: int | None = key(None, optional(whole(1)))
    invariant_steps: int | None = key(None, optional(whole(1)))  # AdaScale: stop at this many scale-invariant steps
    clip_norm: float | None = key(None, optional(checks.positive))
    precision: str = key("fp32", checks.one_of("fp32", "bf16", "fp16"))
    seed: int = key(0, whole(0))
    shuffle: bool = key(True, flag)
    # Each has a glob over parameter names under "match", and optimizer options.
    param_groups: tuple[dict[str, Any], ...] = key([], checks.param_groups, with_tuples)

    metrics: dict[str, Callable[[], Any] | None] = key([], checks.metrics, dict.fromkeys)  # None: a built-in one
    eval_every: int | None = key(None, optional(whole(1)))  # steps between validations
    keep_best: str | None = key(None, optional(checks.val_metric))  # the metric whose best weights are kept in best/
    patience: int | None = key(None, optional(whole(1)))  # validations without a new best before the run stops

    threads: int | None = key(None, optional(whole(1, 1024)))  # per process; None leaves it to PyTorch
    workers: int = key(0, whole(0, 1024))  # data loader processes
    nproc: int = key(1, whole(1, 1024))  # data-parallel processes
    shard: bool = key(False, flag)  # divide gradients and optimizer state among them

    save_every: int | timedelta | None = key("15m", optional(checks.interval), _steps_or_time)
    resume: Path | None = key(None, optional(checks.resume), Path)
    logger: str = key("none", checks.logger)
