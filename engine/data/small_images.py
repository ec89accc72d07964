"""MNIST, Fashion-MNIST and CIFAR-10, kept in memory as bytes, from a folder or by torchvision's download."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from .checks import require_choice, require_classes, require_counts, require_path
from .formats import CIFAR_SHAPE, read_cifar_batch, read_idx

IDX_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "val": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
CIFAR_FILES = {"train": tuple(f"data_batch_{number}" for number in range(1, 6)), "val": ("test_batch",)}
SHIFT = 4  # pixels by which augmentation moves an image, at most


@dataclass(frozen=True)
class Source:
    torchvision_name: str
    files: Mapping[str, Sequence[str]]
    subfolders: tuple[str, ...]  # where downloads and archives put the files
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    installed: str | None = None  # where a system package puts them


SOURCES = {
    "mnist": Source("MNIST", IDX_FILES, ("raw", "MNIST/raw"), (0.1307,), (0.3081,)),
    "fashion_mnist": Source(
        "FashionMNIST",
        IDX_FILES,
        ("raw", "FashionMNIST/raw"),
        (0.2860,),
        (0.3530,),
        "/usr/share/datasets/fashion-mnist",
    ),
    "cifar10": Source(
        "CIFAR10",
        CIFAR_FILES,
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        (0.4914, 0.4822, 0.4465),
        (0.2470, 0.2435, 0.2616),
    ),
}


class ByteImages(Dataset):
    """Turns an image into normalized floats only when it is read."""

    def __init__(self, images: Tensor, labels: Tensor, source: Source, size: int, channels: int, augment: bool) -> None:
        self.images, self.labels = images, labels
        self.size, self.channels, self.augment = size, channels, augment
        self.mean = 255 * torch.tensor(source.mean).view(-1, 1, 1)
        self.deviation = 255 * torch.tensor(source.deviation).view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        if self.augment:
            image = _shifted_and_flipped(image)
        image = (image - self.mean) / self.deviation
        if image.shape[1:] != (self.size, self.size):
            image = functional.interpolate(image[None], self.size, mode="bilinear")[0]
        if len(image) != self.channels:
            image = image.mean(0, keepdim=True).expand(self.channels, -1, -1)
        return image, int(self.labels[index])


def load(
    name: str, root: str | None, size: int, channels: int, augment: bool = False, classes: int | None = None
) -> dict[str, Dataset]:
    """The training set, and the test set as ``val``. ``classes`` is how many the model can tell apart."""
    require_choice("data.name", name, SOURCES)
    require_counts("data", size=size, channels=channels)
    source = SOURCES[name]
    folder = _default_folder(source) if root is None else require_path("data.root", root, f"a folder of {name}'s files")
    datasets: dict[str, Dataset] = {}
    for split, stems in source.files.items():
        paths = [_require_file(folder, source, stem) for stem in stems]
        images, labels = _read_cifar(paths) if name == "cifar10" else _read_idx_pair(*paths)
        require_classes(str(paths[-1]), int(labels.max()) + 1, classes)
        datasets[split] = ByteImages(images, labels, source, size, channels, augment and split == "train")
    return datasets


def _shifted_and_flipped(image: Tensor) -> Tensor:
    top, left = torch.randint(2 * SHIFT + 1, (2,)).tolist()
    height, width = image.shape[1:]
    image = functional.pad(image, (SHIFT,) * 4)[:, top : top + height, left : left + width]
    return image.flip(2) if torch.rand(()) < 0.5 else image


def _read_idx_pair(images_path: Path, labels_path: Path) -> tuple[Tensor, Tensor]:
    images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
    if len(images) != len(labels):
        raise ConfigError(
            f"{images_path} has {len(images)} images but {labels_path} has {len(labels)} labels. Fetch both again."
        )
    return images.unsqueeze(1), labels


def _read_cifar(paths: list[Path]) -> tuple[Tensor, Tensor]:
    pixels, labels = bytearray(), []
    for path in paths:
        images, batch_labels = read_cifar_batch(path)
        pixels += numpy.ascontiguousarray(images).data
        labels += batch_labels
    return torch.frombuffer(pixels, dtype=torch.uint8).view(-1, *CIFAR_SHAPE), torch.tensor(labels)


def _find(folder: Path, source: Source, stem: str) -> Path | None:
    names = (stem, f"{stem}.gz", f"{stem}.bin", stem.replace("-idx", ".idx"))
    paths = (folder / subfolder / name for subfolder in ("", *source.subfolders) for name in names)
    return next((path for path in paths if path.is_file()), None)


def _require_file(folder: Path, source: Source, stem: str) -> Path:
    path = _find(folder, source, stem)
    if path is None:
        raise ConfigError(f"{folder / stem} is missing. Put it there, or set data.root=null to download the data.")
    return path


def _default_folder(source: Source) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tightfit" / "data"
    for folder in [Path(source.installed), cache] if source.installed else [cache]:
        if all(_find(folder, source, stem) for stems in source.files.values() for stem in stems):
            return folder
    _download(source, cache)
    return cache


def _download(source: Source, cache: Path) -> None:
    from filelock import FileLock
    from torchvision import datasets

    shed_library_pages()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The processes of one job all get here at once.
        with FileLock(cache / "download.lock"):
            getattr(datasets, source.torchvision_name)(cache, download=True)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{source.torchvision_name} could not be downloaded to {cache} ({cause}). "
            "Set data.root to a folder that holds its files."
        ) from None
