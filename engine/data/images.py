"""Read an image file as a viewer shows it."""

import contextlib
import struct
from pathlib import Path
from typing import Any

import numpy

from ..spec.errors import ConfigError
from ..spec.text import reading

_NEEDING_PLUGINS = (".heic", ".heif")  # better named as unreadable than skipped
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".webp", ".avif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm"),
    *_NEEDING_PLUGINS,
)
_ORIENTATION = 0x112  # the EXIF tag


def read_image(path: str, mode: str, least_side: int | None = None) -> Any:
    """Upright, on white where it is transparent, in 8 bits a channel; of an animation, the first frame.

    With ``least_side``, a large image is shrunk towards that at once, and a JPEG is never decoded at its full size.
    """
    from PIL import Image, ImageOps

    try:
        with open(path, "rb") as file:
            image: Any = Image.open(file)
            if least_side:
                image.draft(None, (least_side, least_side))
            image.load()
            orientation = image.getexif().get(_ORIENTATION)
        if least_side and (factor := min(image.size) // least_side) > 1:
            # Pillow averages no palette or 16 bits, and would first copy an image with an alpha channel.
            can_average = image.mode in ("L", "RGB", "CMYK") and not image.has_transparency_data
            size = (image.width // factor, image.height // factor)
            image = image.resize(size, Image.Resampling.BOX if can_average else Image.Resampling.NEAREST)
            image.getexif()[_ORIENTATION] = orientation or 1
        # It turns the image first, and only then may fail to write a camera's odd tags back.
        with contextlib.suppress(TypeError, KeyError, AttributeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_eight_bits(numpy.asarray(image), image.info.get("transparency")))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == mode else image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ConfigError(f"{path} is not a readable image ({error}). Replace or remove it.") from None


def require_readable(path: Path) -> None:
    """Whatever can be told without opening it, so that a run does not end at this file after hours."""
    from PIL import Image

    if path.suffix.lower() in _NEEDING_PLUGINS and path.suffix.lower() not in Image.registered_extensions():
        raise ConfigError(f"{path} is in a format that Pillow cannot read. Convert it to JPEG, or remove it.")
    with reading(path):
        if not path.stat().st_size:
            raise ConfigError(f"{path} is empty. Replace or remove it.")


def size_of(path: str) -> tuple[int, int]:
    from PIL import Image

    with Image.open(path) as image:
        return image.size


def _eight_bits(values: numpy.ndarray, transparent: int | None) -> numpy.ndarray:
    """Pillow's own conversion clips deep grey values at 255, where it should scale them."""
    white = 1 if values.dtype.kind == "f" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, where 0 is black and {white} white")
    scaled = numpy.rint(values * numpy.float32(255 / white)).astype(numpy.uint8)
    return scaled if transparent is None else numpy.where(values == transparent, 255, scaled)
