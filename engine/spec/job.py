"""One job, as the launcher hands it to the engine: checked values and factories, with no Hydra and no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .options import MemoryOptions


@dataclass(frozen=True)
class AdaScaleOptions:
    scale: float | None = None
    smoothing: float | None = None


@dataclass(frozen=True)
class BenchOptions:
    dry_run: int = 2
    n_reps: int = 5
    n_inputs: int = 1
    optimizer_step: bool = False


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
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    adascale: AdaScaleOptions | None = None
    batch_size: int = 8
    microbatches: int = 1
    accumulate: int = 1
    steps: int | None = None
    epochs: int | None = None
    invariant_steps: int | None = None  # under AdaScale, stop at this many scale-invariant steps
    workers: int = 0
    seed: int = 0
    shuffle: bool = True
    threads: int | None = None
    precision: str = "fp32"
    clip_norm: float | None = None
    nproc: int = 1
    save_every: int | None = None
    resume: Path | None = None
    tensorboard: bool = False
    bench: BenchOptions = field(default_factory=BenchOptions)
    arguments: dict[str, Any] = field(default_factory=dict)  # of the factories, by key, for a resume to compare
    shard: bool = False  # divide gradients and optimizer state among the nproc processes
    adapter: Callable[[], Callable[[Any], Any]] | None = None  # -> f(model), the model with its adapter
    param_groups: tuple[dict[str, Any], ...] = ()  # each a glob under "match", and optimizer options
    metrics: dict[str, Callable[[], Any] | None] = field(default_factory=dict)  # by name; None: a built-in one
    eval_every: int | None = None
    keep_best: str | None = None
    patience: int | None = None
    logger: str = "none"  # none, tensorboard, wandb or mlflow
    config: dict[str, Any] = field(default_factory=dict)  # every key with its value, for the logger
    weights: Path | None = None  # eval: the folder of weights to score
