"""Tightfit's Python interface. The names in ``__all__`` are public; the submodules are not.

They load on first use, so that the launcher can read the torch-free modules without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .spec.systems import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from .adascale.optimizer import AdaScale, AdaScaleWrapper
    from .api.block import fit
    from .api.fitted import Fitted
    from .pipeline.balance import balance_by_size, balance_by_time
    from .spec.errors import BudgetTooSmall, ConfigError, TightfitError, Unsupported

__all__ = [
    "AdaScale",
    "AdaScaleWrapper",
    "BudgetTooSmall",
    "ConfigError",
    "Fitted",
    "TightfitError",
    "Unsupported",
    "balance_by_size",
    "balance_by_time",
    "fit",
]

_HOMES = {
    "AdaScale": ".adascale.optimizer",
    "AdaScaleWrapper": ".adascale.optimizer",
    "BudgetTooSmall": ".spec.errors",
    "ConfigError": ".spec.errors",
    "Fitted": ".api.fitted",
    "TightfitError": ".spec.errors",
    "Unsupported": ".spec.errors",
    "balance_by_size": ".pipeline.balance",
    "balance_by_time": ".pipeline.balance",
    "fit": ".api.block",
}


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith((".api", ".pipeline")):
        _refuse_windows()
    return getattr(import_module(_HOMES[name], __name__), name)
