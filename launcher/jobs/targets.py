"""Call the code that a ``_target_`` names, in the job's process.

Hydra's ``instantiate`` wraps whatever a target raises, out of memory included, and importing Hydra would add to every
budget. This reads the same keys: ``_target_``, ``_args_``, ``_partial_`` and ``_recursive_``.
"""

import functools
import inspect
import pkgutil
import traceback
from collections.abc import Callable
from typing import Any

from tightfit.engine.data.checks import naming_files
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.words import suggest

_SPECIAL = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
_SCHEDULER = (
    "It must return a function f(step, total_steps) that gives the factor on optimizer.lr, so PyTorch's scheduler "
    "classes do not fit. Write such a target, or choose scheduler=step or scheduler=cosine."
)


def factory(key: str, option: dict[str, Any]) -> Callable[..., Any]:
    """Nothing is imported until the factory is called, so that the engine decides when memory is spent.

    What the engine knows of the data and of saved weights goes to a target that has a parameter for it.
    """

    def build(*args: Any, data_info: Any = None, saved: Any = None) -> Any:
        saved = saved if option["_target_"].startswith("tightfit.") else None  # A user's may mean something else by it.
        offers = {name: value for name, value in (("data_info", data_info), ("saved", saved)) if value is not None}
        return _call(key, {**option, "_partial_": False} if args else option, args, **offers)

    return build


def _call(key: str, option: dict[str, Any], leading: tuple[Any, ...] = (), /, **offers: Any) -> Any:
    target = _locate(f"{key}._target_", option["_target_"])
    build = _build if option.get("_recursive_", True) else lambda _, value: value
    args = [*leading, *build(f"{key}._args_", option.get("_args_", []))]
    keywords = {name: build(f"{key}.{name}", value) for name, value in option.items() if name not in _SPECIAL}
    keywords = {name: value for name, value in offers.items() if name in _parameters(target)} | keywords
    if key == "scheduler" and "optimizer" in _parameters(target) - keywords.keys():
        raise ConfigError(f"scheduler._target_={option['_target_']} takes an optimizer. {_SCHEDULER}")
    if option.get("_partial_"):
        return functools.partial(target, *args, **keywords)
    is_torchs = option["_target_"].startswith("torch.")
    _check_arguments(key, option["_target_"], target, args, keywords)
    try:
        with naming_files(key):
            built = target(*args, **(_with_tensors(keywords) if key == "loss" and is_torchs else keywords))
    except (ValueError, TypeError) as error:
        # PyTorch's optimizers and losses only check their arguments here.
        if is_torchs and key in ("optimizer", "loss"):
            raise ConfigError(f"{key}: {error}. Change that {key}.* key.") from None
        raise
    if key == "scheduler" and not callable(built):
        raise ConfigError(f"scheduler._target_={option['_target_']} returned a {type(built).__name__}. {_SCHEDULER}")
    return built


def _parameters(target: Any) -> set[str]:
    try:
        return set(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return set()


def _with_tensors(keywords: dict[str, Any]) -> dict[str, Any]:
    """Class weights are a list in YAML."""
    import torch

    lists = {name: value for name, value in keywords.items() if isinstance(value, list)}
    return keywords | {name: torch.tensor(value, dtype=torch.float32) for name, value in lists.items()}


def _build(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_build(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return _call(key, value)
    return {name: _build(f"{key}.{name}", item) for name, item in value.items()}


def _locate(key: str, name: Any) -> Callable[..., Any]:
    parts = str(name).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{key}={name} is not a dotted name. Write module.function, as in my_code.build_model.")
    found = _import(key, name, parts[0])
    for count, part in enumerate(parts[1:], start=2):
        if not hasattr(found, part) and hasattr(found, "__path__"):
            submodules = [module.name for module in pkgutil.iter_modules(found.__path__)]
            if part in submodules or count < len(parts):
                _import(key, name, ".".join(parts[:count]))
        if not hasattr(found, part):
            hint = suggest(part, [other for other in dir(found) if not other.startswith("_")]) or " Check the name."
            raise ConfigError(f"{key}={name}: {'.'.join(parts[: count - 1])} has no {part}.{hint}")
        found = getattr(found, part)
    if not callable(found):
        raise ConfigError(f"{key}={name} cannot be called. Name a function or a class.")
    return found


def _import(key: str, name: str, module: str) -> Any:
    try:
        return __import__(module)
    except ModuleNotFoundError as error:
        own = error.name == module
        fix = "Put it in the working directory or on PYTHONPATH" if own else f"{module} imports it, so install it"
        raise ConfigError(f"{key}={name}: there is no module {error.name}. {fix}.") from None
    except (ImportError, SyntaxError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise ConfigError(f"{key}={name} cannot be imported: {error}{where}. Mend that line.") from None


def _check_arguments(key: str, name: str, target: Any, args: list[Any], keywords: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(target, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        unknown = [keyword for keyword in keywords if keyword not in signature.parameters]
        hint = suggest(unknown[0], signature.parameters) if unknown else ""
        takes = ", ".join(list(signature.parameters)[len(args) :]) or "no arguments"
        raise ConfigError(f"The {key}.* keys do not fit {name}: {error}.{hint} It takes {takes}.") from None
