"""``data.augment``: the random changes that are made to training images."""

from collections.abc import Callable, Sequence
from typing import Any

from .checks import require_choice

Transform = Callable[[Any], Any]
Choice = Sequence[str] | str | bool | None
USUAL = ("crop", "flip")


def augmentations(choice: Choice, crop: Transform, *, is_usual: bool = False) -> list[Transform]:
    """``crop`` is the data's own kind of crop, and comes first. ``is_usual`` says what None stands for."""
    choice = is_usual if choice is None else choice
    choice = USUAL if choice in (True, "true") else () if choice in (False, "none") else choice
    names: Sequence[object] = choice if isinstance(choice, list | tuple) else [choice]
    if not names:
        return []
    from torchvision import transforms

    known = {
        "crop": crop,
        "flip": transforms.RandomHorizontalFlip(),
        "vertical_flip": transforms.RandomVerticalFlip(),
        "rotate": transforms.RandomRotation(15, transforms.InterpolationMode.BILINEAR),
        "color": transforms.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4),
        "trivial_augment": transforms.TrivialAugmentWide(),
    }
    for name in names:
        require_choice("data.augment", name, known)
    return [transform for name, transform in known.items() if name in names]
