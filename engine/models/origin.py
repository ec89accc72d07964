"""What a built-in model option knows of a model, and its adapter and saved folder need later."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

_ATTRIBUTE = "tightfit_origin"


@dataclass(frozen=True)
class Origin:
    is_pretrained: bool = True
    drawn: tuple[str, ...] = ()  # modules that the checkpoint does not have as they are, such as a new head
    tokenizer: str | None = None
    adapter: str | None = None  # the folder of a saved adapter that it has yet to get
    class_orders: dict[str, list[int]] = field(default_factory=dict)  # by head: where each output was before
    new_tokens: tuple[int, ...] = ()  # that were added to its tokenizer, and so have untrained rows
    use_cache: bool | None = None  # the model's own setting, which is off while it trains


def note_origin(model: nn.Module, **changes: Any) -> None:
    setattr(model, _ATTRIBUTE, replace(origin_of(model), **changes))


def origin_of(model: nn.Module) -> Origin:
    return getattr(model, _ATTRIBUTE, Origin())
