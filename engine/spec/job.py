"""One job, as the launcher hands it to the engine: checked values and factories, with no Hydra and no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import checks
from .checks import flag, optional, whole
from .errors import ConfigError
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


@dataclass(frozen=True)
class Generation:
    """How a model writes text, under the names that transformers has. With none of them set, greedily."""

    max_new_tokens: int | None = key(None, optional(whole(1)))
    min_new_tokens: int | None = key(None, optional(whole(0)))
    do_sample: bool | None = key(None, optional(flag))  # None samples if one of the next three is set
    temperature: float | None = key(None, optional(checks.not_negative))
    top_p: float | None = key(None, optional(checks.real("above 0, and 1 at most", lambda share: 0 < share <= 1)))
    top_k: int | None = key(None, optional(whole(1)))
    num_beams: int | None = key(None, optional(whole(1)))
    repetition_penalty: float | None = key(None, optional(checks.positive))
    no_repeat_ngram_size: int | None = key(None, optional(whole(0)))

    @property
    def samples(self) -> bool:
        return bool(self.do_sample or self.temperature or self.top_p or self.top_k)

    def check(self) -> None:
        if self.samples and (self.do_sample is False or self.temperature == 0):
            greedy = "do_sample=false" if self.do_sample is False else "temperature=0"
            raise ConfigError(f"generation.{greedy} takes the likeliest token, and another key samples. Remove one.")


def _steps_or_time(value: int | str) -> int | timedelta:
    return value if isinstance(value, int) else timedelta(seconds=checks.duration("save_every", value))


@dataclass(frozen=True)
class Job:
    command: str  # train, plan, bench, eval, predict or export
    folder: Path
    name: str  # the model option's name, for printouts
    model: Callable[..., Any]  # -> nn.Module
    data: Callable[..., Any]  # -> a Dataset, or a mapping with train and optionally val
    optimizer: Callable[[Any], Any]  # parameters -> torch.optim.Optimizer
    scheduler: Callable[[], Callable[[int, int], float]]  # -> f(step, total steps), a factor on the rate
    loss: Callable[[], Any]  # -> f(output, target)
    adapter: Callable[[], Callable[[Any], Any]] | None = None  # -> f(model), the model with its adapter
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    adascale: AdaScaleOptions | None = None
    bench: BenchOptions = field(default_factory=BenchOptions)
    weights: Path | None = None  # eval, predict and export: the folder of weights to use
    prompt: str | None = None  # predict: the one text to predict for
    generation: Generation = field(default_factory=Generation)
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
    compile: bool = key(False, flag)  # run each block through torch.compile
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
