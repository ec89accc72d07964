"""What a built-in model option knows of a model, and its adapter and saved folder need later."""

from dataclasses import dataclass

from torch import nn

_ATTRIBUTE = "tightfit_origin"


@dataclass(frozen=True)
class Origin:
    is_pretrained: bool = True
    drawn: tuple[str, ...] = ()  # modules that the checkpoint does not have as they are, such as a new head
    tokenizer: str | None = None
    use_cache: bool | None = None  # the model's own setting, which is off while it trains


def note_origin(model: nn.Module, origin: Origin) -> None:
    setattr(model, _ATTRIBUTE, origin)


def origin_of(model: nn.Module) -> Origin:
    return getattr(model, _ATTRIBUTE, Origin())
