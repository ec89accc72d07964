"""Images in ``root/train/CLASS/`` and ``root/val/CLASS/``, with ImageNet's usual transforms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from ..tasks.classification import ImageClassification
from .augmentation import Choice, augmentations
from .checks import require_classes, require_counts, require_path
from .corpus import listed
from .files import is_hidden, visible_files
from .images import SUFFIXES, read_image, require_readable, size_of
from .info import NO_INFO, DataInfo, Saved, saved_labels
from .records import shown
from .unlabelled import Row, Unlabelled

# By channel count: the mean and standard deviation of MNIST, and of ImageNet.
STATISTICS = {1: ((0.1307,), (0.3081,)), 3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}
_LEAST_SIDE = 896  # An image under twice this takes little memory, and is read as it is.
_VALIDATION = ("val", "valid", "validation")  # The first that exists is used.


class ImageFiles(Dataset):
    """With ``crop``, the transform gives an image the side ``size``. Otherwise it must have it already."""

    def __init__(
        self, samples: list[tuple[str, int]], channels: int, transform: Callable[[Any], Tensor], size: int, crop: bool
    ) -> None:
        self.samples, self.transform, self.size, self.crop = samples, transform, size, crop
        self.mode = "L" if channels == 1 else "RGB"
        self.info = NO_INFO

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.read(path), label

    def read(self, path: str) -> Tensor:
        # The smallest random crop is a quarter of the side, and still has a pixel for each of the output's.
        image = read_image(path, self.mode, max(4 * self.size, _LEAST_SIDE))
        if not self.crop and image.size != (self.size, self.size):
            width, height = size_of(path)
            raise ConfigError(
                f"{path} is {width} x {height}, but data.size={self.size}. "
                "Set data.size to the images' side, or data.crop=true to resize them."
            )
        return self.transform(image)


def image_folder(
    root: str | None,
    size: int = 224,
    crop: bool = True,
    channels: int = 3,
    classes: int | None = None,
    augment: Choice = None,
    path: str | None = None,
    saved: Saved | None = None,
) -> dict[str, ImageFiles] | Unlabelled:
    """Labels number the folders of ``train`` in order of name. ``classes`` is how many the model can tell apart.

    ``path`` is what ``launch predict`` reads, in place of ``root``.
    """
    require_counts("data", size=size, channels=channels)
    if channels not in STATISTICS:
        raise ConfigError(f"data.channels={channels} must be 1 (grey) or 3 (colour).")
    trained = saved_labels(saved.folder) if saved else ()
    info = DataInfo(task=ImageClassification.name, labels=trained, pixels=STATISTICS[channels])
    if saved and saved.predicts:
        if saved.prompt is not None:
            raise ConfigError("This model classifies images, and takes no prompt. Give data.path=FOLDER.")
        return _to_classify(
            path or root, ImageFiles([], channels, _transform(False, size, crop, channels), size, crop), info
        )
    if path is not None:
        raise ConfigError("data=imagefolder trains on data.root, and ignores data.path. Remove it.")
    folder = require_path("data.root", root, "a folder that holds train/CLASS/ and, optionally, val/CLASS/")
    names = trained or tuple(_class_names(folder / "train"))
    labels = {name: label for label, name in enumerate(names)}
    require_classes(str(folder / "train"), len(labels), classes)
    found = [folder / name for name in _VALIDATION if (folder / name).exists()]
    splits = dict(zip(("train", "val"), (folder / "train", *found), strict=False))
    unused: list[str] = []
    datasets = {
        split: ImageFiles(
            _samples(images, labels, unused),
            channels,
            _transform(augment if split == "train" else False, size, crop, channels),
            size,
            crop,
        )
        for split, images in splits.items()
    }
    datasets["train"].info = replace(info, summary=f"Not used: {listed(unused)}." * bool(unused), labels=names)
    shed_library_pages()
    return datasets


def _to_classify(path: str | None, reader: ImageFiles, info: DataInfo) -> Unlabelled:
    """For ``launch predict``: an image, or all those under a folder."""
    root = require_path("data.path", path, "an image or a folder of images")
    found = visible_files(root) if root.is_dir() else [root]
    names = {file: str(file.relative_to(root)) if root.is_dir() else file.name for file in found}
    images = [file for file in found if file.suffix.lower() in SUFFIXES]
    if not images:
        raise ConfigError(f"{root} has no images ({' '.join(SUFFIXES)}). Set data.path to a folder of them.")
    for file in images:
        require_readable(file)
    unused = [shown(name) for file, name in names.items() if file.suffix.lower() not in SUFFIXES]
    return Unlabelled(
        ImageClassification(info),
        lambda: (Row({"path": names[file]}, partial(reader.read, str(file))) for file in images),
        lambda: [f"Not used: {listed(unused)}."] * bool(unused),
    )


def _class_names(folder: Path) -> list[str]:
    try:
        names = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not is_hidden(entry.name))
    except OSError as error:
        raise ConfigError(f"{folder}: {error.strerror}. data.root must hold {folder.name}/CLASS/IMAGE.") from None
    if not names:
        raise ConfigError(f"{folder} has no class folders. Put each class's images in {folder}/CLASS/.")
    return names


def _samples(folder: Path, labels: dict[str, int], unused: list[str]) -> list[tuple[str, int]]:
    """The names of the files that are no images are added to ``unused``."""
    samples = []
    # Validation takes its labels from training: numbering its own folders goes wrong as soon as it lacks a class.
    for name in _class_names(folder):
        if name not in labels:
            raise ConfigError(f"{folder / name} is a class that {folder.parent / 'train'} lacks. Add or remove it.")
        found = []
        for file in visible_files(folder / name):
            if file.suffix.lower() in SUFFIXES:
                require_readable(file)
                found.append(file)
            else:
                unused.append(shown(file.relative_to(folder.parent)))
        if not found:
            raise ConfigError(f"{folder / name} has no images ({' '.join(SUFFIXES)}). Add some or remove it.")
        samples += [(str(file), labels[name]) for file in sorted(found, key=lambda file: (str(file.parent), file.name))]
    return samples


def _transform(augment: Choice, size: int, crop: bool, channels: int) -> Callable[[Any], Tensor]:
    from torchvision import transforms

    random_crop = transforms.RandomResizedCrop(size)
    steps = augmentations(augment, random_crop, is_usual=crop)
    if crop and random_crop not in steps:
        steps = [transforms.Resize(round(size * 256 / 224)), transforms.CenterCrop(size), *steps]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*STATISTICS[channels])])
