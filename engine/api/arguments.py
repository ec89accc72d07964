"""Check the arguments of ``fit``, and name each mistake."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..adascale.optimizer import AdaScale
from ..spec.budget import MIB
from ..spec.errors import ConfigError, Unsupported
from ..spec.job import Job
from ..spec.keys import keys_of
from ..spec.options import STRATEGIES, MemoryOptions, Strategy
from .parallel import check_can_be_watched, check_not_in_ddp

_KEYS = keys_of(Job) | keys_of(MemoryOptions) | keys_of(Strategy)
# A pipeline and the operator log need a run's folder and processes, which only the launch command has.
_OWN_OPTIONS = {
    strategy: {name for name, key in _KEYS.items() if strategy in key.strategies and name != "save_log"}
    for strategy in STRATEGIES
    if strategy != "gpipe"
}
_OF_THE_STEP = ("step_in_backward", "step_on_host")
NEEDS_BLOCK = "fit works only inside its block: write `with fit(model, optimizer) as fitted:`, and train in there."


def with_unit(size: object) -> object:
    """A whole number from 1 MiB is bytes. A smaller one is more likely MiB or GB, and still needs its unit."""
    return f"{size}B" if isinstance(size, Integral) and int(size) >= MIB else size


def check_values(**values: Any) -> None:
    for key, value in values.items():
        checked = _KEYS[key].check(key, value)  # which also takes a value as a config file spells it
        if checked != value or (isinstance(checked, int) and type(value) is not type(checked)):
            wanted = "True or False" if isinstance(checked, bool) else f"written {checked!r}"
            raise ConfigError(f"{key}={value!r} must be {wanted}.")


def read_strategy(name: str, options: dict[str, Any]) -> Strategy:
    if not isinstance(name, str) or name not in _OWN_OPTIONS:
        hint = " A pipeline needs several processes: use the launch command." if name in STRATEGIES else ""
        raise ConfigError(f"strategy={name} is not one of {', '.join(_OWN_OPTIONS)}.{hint}")
    own = ", ".join(sorted(_OWN_OPTIONS[name])) or "none"
    for key in sorted(options.keys() - _OWN_OPTIONS[name]):
        if any(key in others for others in _OWN_OPTIONS.values()):
            raise ConfigError(f"strategy={name} has no option {key}. It has: {own}.")
        hint = " Split the batch yourself, and set accumulate." if key == "microbatches" else ""
        raise ConfigError(
            f"fit has no argument {key}.{hint} It takes budget, strategy, accumulate, clip_norm, device, host_budget, "
            f"spill_dir, spill_cache and the options of strategy={name} ({own})."
        )
    check_values(**options)
    return Strategy(name, **options)


def check_given(model: object, optimizer: object) -> None:
    """Each may still be a function that makes it."""
    if _is_or_makes(model, Optimizer) or _is_or_makes(optimizer, nn.Module):
        raise ConfigError("fit takes the model first and its optimizer second, as in fit(model, optimizer).")
    if model is None and optimizer is None:
        return
    if isinstance(model, str | Real):
        raise ConfigError(f"model is {kind_of(model)}. If that is the budget, write fit(budget={model!r}).")
    if not callable(model):
        raise ConfigError(f"model is {kind_of(model)}. Pass an nn.Module, or a function that builds one.")
    if isinstance(optimizer, str | Real):
        raise ConfigError(f"fit's second argument is the optimizer. Write fit(model, budget={optimizer!r}).")
    if not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
        raise ConfigError(
            f"optimizer is {kind_of(optimizer)}. Pass one optimizer or a function that makes it, or pass none and "
            "keep your own backward() and step()."
        )
    if isinstance(optimizer, Optimizer) and not isinstance(model, nn.Module):
        raise ConfigError("model is a function, so optimizer must be one too, as in lambda weights: AdamW(weights).")


def check_left_to_script(accumulate: int, clip_norm: float | None, options: dict[str, Any]) -> None:
    """With no optimizer, the script takes the steps, so ``fit`` could not do as these say."""
    given = ["accumulate"] * (accumulate != 1) + ["clip_norm"] * (clip_norm is not None)
    for key in given + [key for key in _OF_THE_STEP if options.get(key)]:
        raise ConfigError(
            f"{key} changes how a step is taken, and with no optimizer given the script takes the steps itself. "
            "Leave it out, or write fit(model, optimizer) and use fitted.step."
        )


def made(given: nn.Module | Callable[[], object]) -> nn.Module:
    model = given if isinstance(given, nn.Module) else given()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The function given as model returned {kind_of(model)}. It must return an nn.Module.")
    return model


def check_pair(model: nn.Module, optimizer: object) -> None:
    # Their hooks read ``.grad`` during backward, where it has been taken.
    if isinstance(optimizer, AdaScale):
        raise Unsupported("fit cannot take an AdaScale optimizer. Use the launch command with optimizer=adascale_sgd.")
    check_can_be_watched(*model.modules())
    check_not_in_ddp(*model.modules())
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"The function given as optimizer returned {kind_of(optimizer)}. It must return one.")
    if set(model.parameters()).isdisjoint(weight for group in optimizer.param_groups for weight in group["params"]):
        raise ConfigError("The optimizer has none of the model's parameters. Make it from model.parameters().")


def kind_of(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


def _is_or_makes(value: object, kind: type) -> bool:
    return isinstance(value, kind) or (isinstance(value, type) and issubclass(value, kind))
