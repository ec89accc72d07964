"""Any torchvision classifier by name, fitted to the data's channels and classes."""

from typing import Any

import torch
from torch import nn

from ..data.checks import require_choice, require_counts
from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from .origin import note_origin

# In training these return extra logits beside the main ones, which no loss of (output, target) takes.
AUXILIARY_HEADS = {"inception_v3": ("AuxLogits",), "googlenet": ("aux1", "aux2")}


def classifier(
    name: str, num_classes: int = 1000, channels: int = 3, weights: str | None = None, **options: Any
) -> nn.Module:
    """``options`` go to torchvision's constructor. With ``weights``, a head of another size starts afresh."""
    from torchvision import models

    shed_library_pages()
    require_choice("model.name", name, models.list_models(models))
    require_counts("model", num_classes=num_classes, channels=channels)
    if weights is None:
        options["num_classes"] = num_classes
        if name in AUXILIARY_HEADS:
            options.update(aux_logits=False, init_weights=True)
    else:
        require_choice("model.weights", weights, list(models.get_model_weights(name).__members__))
    try:
        model = models.get_model(name, weights=weights, progress=False, **options)
    except TypeError as error:
        raise ConfigError(f"model.name={name} does not take these settings: {error}. Remove that key.") from None
    except OSError as error:
        if weights is None:
            raise
        url = models.get_model_weights(name)[weights].url
        raise ConfigError(
            f"model.weights={weights} could not be fetched: {error}. "
            f"Put {url} in {torch.hub.get_dir()}/checkpoints, or set model.weights=null."
        ) from None

    for head in AUXILIARY_HEADS.get(name, ()):
        model.aux_logits = False
        setattr(model, head, None)
    _fit_head(model, num_classes)
    if channels != 3:
        _fit_stem(model, channels)
    return model.train()


def _fit_head(model: nn.Module, num_classes: int) -> None:
    path, head = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][
        -1
    ]
    outputs, inputs = head.weight.shape[:2]
    if outputs != num_classes:
        fresh = nn.Linear(inputs, num_classes) if isinstance(head, nn.Linear) else nn.Conv2d(inputs, num_classes, 1)
        model.set_submodule(path, fresh)
        note_origin(model, drawn=(path,))


def _fit_stem(model: Any, channels: int) -> None:
    """Spread the colour filters evenly, so that a grey image gives what its three-channel copy would."""
    stem = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    stem.weight = nn.Parameter(stem.weight.detach().sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels)
    stem.in_channels = channels
    if getattr(model, "transform_input", False):
        model.transform_input = False
