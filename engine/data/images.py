"""Read an image file as a viewer shows it."""

import contextlib
import struct
from typing import Any

import numpy

from ..spec.errors import ConfigError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".webp", ".avif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm"),
    *(".heic", ".heif"),  # Pillow needs a plugin for these: better named as unreadable than skipped
)


def read_image(path: str, mode: str) -> Any:
    """Upright, on white where it is transparent, in 8 bits a channel; of an animation, the first frame."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            file.load()
            # It turns the image first, and only then may fail to write a camera's odd tags back.
            with contextlib.suppress(TypeError, KeyError, AttributeError, struct.error):
                ImageOps.exif_transpose(file, in_place=True)
            image = file.copy()
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_eight_bits(numpy.asarray(image), image.info.get("transparency")))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"{path} is not a readable image ({error}). Replace or remove it.") from None


def _eight_bits(values: numpy.ndarray, transparent: int | None) -> numpy.ndarray:
    """Pillow's own conversion clips deep grey values at 255, where it should scale them."""
    white = 1 if values.dtype.kind == "f" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, where 0 is black and {white} white")
    scaled = numpy.rint(values * numpy.float32(255 / white)).astype(numpy.uint8)
    return scaled if transparent is None else numpy.where(values == transparent, 255, scaled)
