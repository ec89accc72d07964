"""AdaScale for a user's own loop: an optimizer wrapper that multiplies each rate by the measured gain.

A *window* is the backward passes behind one update. It is open from the first pass to the last, whose end measures a
sample. That sample enters the averages only when the window is used, because a GradScaler may not reveal the loss scale
until ``step``; meanwhile ``gain`` reads a preview.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from ..compat.gradient_kinds import UnscalesItself, scaler_findings
from ..compat.versions import warn_if_untested
from ..spec.errors import ConfigError
from .gain import GainEstimator, default_smoothing
from .norm import squared_norm
from .passes import PassWatcher
from .ranks import Sample, average_gradients, gather_window, process_count, refuse_sharded


class AdaScale(UnscalesItself, Optimizer):
    """Keep a tuned learning-rate schedule while the batch grows by accumulation or by more ranks.

    Args:
        optimizer: the optimizer to wrap. The method is validated for SGD, with or without momentum.
        world_size: the number of ranks; by default the process group's, or 1.
        scale: this batch size over the one the schedule is tuned for; by default ranks times passes.
        smoothing: the moving averages' factor; by default ``max(1 - ranks * passes / 1000, 0)``.
        num_gradients_to_accumulate: backward passes per step on each rank.
        is_scaled_loss: whether each loss is already divided by that number.
        debias_ewma: debias the averages as Adam does; otherwise start with a plain mean, as the paper does.
        grad_scaler: the ``torch.amp.GradScaler``, if any. Needed only if you call its ``unscale_`` yourself.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        world_size: int | None = None,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        is_scaled_loss: bool = True,
        debias_ewma: bool = True,
        *,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        warn_if_untested()
        # Optimizer.__init__ is not called: groups, state and hooks are the inner optimizer's own.
        self._optimizer = optimizer
        self._ranks = _checked_count("world_size", process_count() if world_size is None else world_size)
        self._window = _checked_count("num_gradients_to_accumulate", num_gradients_to_accumulate)
        if self._ranks * self._window == 1:
            raise RuntimeError(
                "AdaScale compares the gradients within a step, so it needs at least two. "
                "Set num_gradients_to_accumulate above 1, or run more than one rank."
            )
        self._is_scaled_loss, self._grad_scaler, self._loss_scale = is_scaled_loss, grad_scaler, 1.0
        self._estimator = GainEstimator(0, self._ranks * self._window, scale, smoothing, debias_ewma)
        self._sample: Sample | None = None
        self._closed, self._hooked, self._invariant_steps = False, True, 0.0
        self._watcher = PassWatcher(self._pass_started, self._pass_ended)
        self._watch_parameters()

    @property
    def scale(self) -> float:
        return self._estimator.scale

    @property
    def smoothing(self) -> float:
        return self._estimator.smoothing

    @property
    def invariant_steps(self) -> float:
        """The sum of the gains of all updates so far. Run the schedule on its floor."""
        return self._invariant_steps

    @property
    def dropped_windows(self) -> int:
        """How many windows were left out of the averages because they held an inf or a NaN."""
        return self._current().dropped

    def gain(self, pg_idx: int | None = None) -> float:
        """The overall gain, or one parameter group's: between 1 and ``scale``."""
        if pg_idx is not None:
            return self._current().gain(pg_idx)
        # A frozen group never gets a sample, and its starting averages would pull the gain towards 1 for ever.
        groups = self.param_groups[: len(self._estimator)]
        return self._current().gain_over(i for i, g in enumerate(groups) if any(p.requires_grad for p in g["params"]))

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step the inner optimizer with each group's rate times its gain, then restore the rates."""
        self._require_no_open_window("step")
        # A closure's passes are this step's window, so they must run before the gain is read.
        if args and callable(args[0]):
            args = (_evaluated(args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = _evaluated(kwargs["closure"])
        self._require_no_open_window("step")
        overflowed = self._unscale()
        self._next_window()
        if overflowed:
            return None
        gain, rates = self.gain(), [group["lr"] for group in self.param_groups]
        try:
            for index, group in enumerate(self.param_groups):
                group["lr"] = rates[index] * self._estimator.gain(index)
            result = self._optimizer.step(*args, **kwargs)
        finally:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate
        self._invariant_steps += gain
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._require_no_open_window("zero_grad")
        self._next_window()
        return self._optimizer.zero_grad(*args, **kwargs)

    def close_window(self) -> None:
        """End a window early, as at the end of an epoch. Every rank must call this after the same number of passes.

        The gradients are averaged over ranks, and scaled losses are corrected to the true pass count. Does nothing
        unless a window is open.
        """
        passes = self._watcher.passes
        if self._closed or not passes:
            return
        with torch.no_grad():
            if self._ranks > 1:
                average_gradients(list(self._watcher.handles), self._ranks)
            self._measure()
            if self._is_scaled_loss:
                for gradient in self._gradients():
                    gradient.mul_(self._window / passes)

    def set_scale(self, scale: float, update_estimate: bool = True) -> None:
        """Change the scale. With ``update_estimate``, the variance is rescaled to the new base batch size."""
        self._settle("set_scale")
        self._estimator.set_scale(scale, update_estimate)

    def set_num_gradients_to_accumulate(self, num_gradients_to_accumulate: int, update_smoothing: bool = True) -> None:
        """Change the passes per step. The scale stays as it is."""
        self._settle("set_num_gradients_to_accumulate")
        self._window = _checked_count("num_gradients_to_accumulate", num_gradients_to_accumulate)
        if update_smoothing:
            self._estimator.smoothing = default_smoothing(self._ranks * self._window)

    def scale_grad_by_num_grads_to_accum(self) -> None:
        """Turn the sum of a window's gradients into their mean, for losses that were not divided."""
        self._require_no_open_window("scale_grad_by_num_grads_to_accum")
        if self._is_scaled_loss or self._window == 1:
            raise RuntimeError(
                "scale_grad_by_num_grads_to_accum() needs is_scaled_loss=False and more than one pass per step. "
                "Here the gradients are already a mean: leave the call out."
            )
        with torch.no_grad():
            for gradient in self._gradients():
                gradient.div_(self._watcher.passes or self._window)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._settle("add_param_group")
        self._optimizer.add_param_group(param_group)
        self._watch_parameters()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, and AdaScale's as plain numbers under ``adascale``."""
        self._settle("state_dict")
        own = {"num_gradients_to_accumulate": self._window, "invariant_steps": self._invariant_steps}
        return {**self._optimizer.state_dict(), "adascale": self._estimator.state_dict() | own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer, and then leaves the averages as they are."""
        self._settle("load_state_dict")
        self._optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != "adascale"})
        self._next_window()
        if (own := state_dict.get("adascale")) is not None:
            self._estimator.load_state_dict(own)
            self._window, self._invariant_steps = own["num_gradients_to_accumulate"], own["invariant_steps"]

    def unhook(self) -> None:
        """Remove every hook. The gain stays where it is."""
        self._hooked = self._closed = False
        self._watcher.unhook()

    @property
    def _hook_handles(self) -> list[RemovableHandle]:
        return list(self._watcher.handles.values())

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self._optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("AdaScale's hooks cannot be copied or pickled. Save its state_dict() instead.")

    def __del__(self) -> None:
        if "_watcher" in vars(self):
            self.unhook()

    def _gradients(self) -> Iterator[Tensor]:
        return (p.grad for group in self.param_groups for p in group["params"] if p.grad is not None)

    def _watch_parameters(self) -> None:
        """Hook what is trainable and not yet hooked: a parameter may be unfrozen at any time."""
        while len(self._estimator) < len(self.param_groups):
            self._estimator.add_group()
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                refuse_sharded(parameter)
                if self._hooked and parameter.requires_grad and parameter not in self._watcher.handles:
                    self._watcher.watch(parameter, index)

    def _pass_started(self) -> None:
        if not self._closed:
            return
        # A loop may skip a bad step and clear the gradients through the model, which tells this object nothing.
        if any(bool(squared_norm(gradient)) for gradient in self._gradients()):
            raise RuntimeError(
                f"AdaScale expects {self._window} backward pass(es) per step and got another. Call step() or "
                "zero_grad() first, or set num_gradients_to_accumulate to the true count."
            )
        self._next_window()

    def _pass_ended(self) -> None:
        if self._watcher.passes == self._window:
            self._measure()

    def _measure(self) -> None:
        watcher, groups = self._watcher, self.param_groups[: len(self._estimator)]
        accumulated = [
            [squared_norm(p.grad) for p in group["params"] if p.grad is not None and p in watcher.handles]
            for group in groups
        ]
        by_pass = [watcher.squares[index] for index in range(len(groups))]
        local, total = gather_window(by_pass, accumulated, next(iter(watcher.handles)).device, self._ranks)
        divisor = self._window if self._is_scaled_loss else 1
        self._sample = Sample(
            [value * divisor**2 for value in local],
            [None if value is None else value * (divisor / watcher.passes) ** 2 for value in total],
            self._ranks * watcher.passes,
        )
        self._closed = True
        if self._grad_scaler is not None:
            self._loss_scale = self._grad_scaler.get_scale()

    def _unscale(self) -> bool:
        """Do a GradScaler's part of the step, if one called it. Returns whether the gradients overflowed."""
        found_inf, grad_scale = scaler_findings(self)
        if found_inf is None:
            return False
        if grad_scale is not None:
            self._loss_scale = float(grad_scale)
            with torch.no_grad():
                for gradient in self._gradients():
                    gradient.mul_(1 / self._loss_scale if self._loss_scale else math.nan)
        elif self._grad_scaler is None:
            warnings.warn(
                "unscale_() hid the loss scale from AdaScale, which skews its gain. Pass grad_scaler= to AdaScale.",
                stacklevel=3,
            )
        return bool(found_inf)

    def _current(self) -> GainEstimator:
        return self._estimator if self._sample is None else self._feed(copy.deepcopy(self._estimator))

    def _feed(self, estimator: GainEstimator) -> GainEstimator:
        if self._sample is not None:
            sample = self._sample.unscaled(self._loss_scale)
            estimator.update(sample.local, sample.total, sample.gradients)
        return estimator

    def _commit(self) -> None:
        self._feed(self._estimator)
        self._sample = None

    def _settle(self, member: str) -> None:
        self._require_no_open_window(member)
        self._commit()

    def _next_window(self) -> None:
        self._commit()
        self._closed = False
        self._watcher.reset()
        self._watch_parameters()

    def _require_no_open_window(self, member: str) -> None:
        if self._watcher.passes and not self._closed:
            raise RuntimeError(
                f"AdaScale.{member}() was called after {self._watcher.passes} of {self._window} backward passes. "
                "Call backward() once per batch until the window is full, or end it early with close_window()."
            )


class AdaScaleWrapper(AdaScale):
    """AdaScale around ``optim_cls(params, **optim_kwargs)``, for callers that want an optimizer's constructor."""

    def __init__(
        self,
        params: Any,
        world_size: int | None = None,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        debias_ewma: bool = True,
        optim_cls: Callable[..., Optimizer] = SGD,
        *,
        is_scaled_loss: bool = True,
        grad_scaler: torch.amp.GradScaler | None = None,
        **optim_kwargs: Any,
    ) -> None:
        super().__init__(
            optim_cls(params, **optim_kwargs),
            world_size,
            scale,
            smoothing,
            num_gradients_to_accumulate,
            is_scaled_loss=is_scaled_loss,
            debias_ewma=debias_ewma,
            grad_scaler=grad_scaler,
        )


def _checked_count(name: str, count: int) -> int:
    if not count >= 1 or count % 1:
        raise ConfigError(f"AdaScale's {name}={count} must be a whole number, 1 or more.")
    return int(count)


def _evaluated(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Run a closure now. The one returned gives that result when first called, and runs it again after that."""
    with torch.enable_grad():
        results = [closure()]
    return lambda: results.pop() if results else closure()
