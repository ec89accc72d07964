"""MNIST, Fashion-MNIST and CIFAR-10, kept in memory as bytes, from a folder or by torchvision's download."""

import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from ..memory.process import shed_library_pages
from ..spec.errors import ConfigError
from ..spec.paths import cache_folder
from .augmentation import Choice, Transform, augmentations
from .checks import require_choice, require_classes, require_counts, require_path

IDX_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "val": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
CIFAR_FILES = {"train": tuple(f"data_batch_{number}" for number in range(1, 6)), "val": ("test_batch",)}
CIFAR_SHAPE = (3, 32, 32)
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

    def __init__(
        self, images: Tensor, labels: Tensor, source: Source, size: int, channels: int, augment: Sequence[Transform]
    ) -> None:
        self.images, self.labels = images, labels
        self.size, self.channels, self.augment = size, channels, augment
        self.mean = 255 * torch.tensor(source.mean).view(-1, 1, 1)
        self.deviation = 255 * torch.tensor(source.deviation).view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        for transform in self.augment:
            image = transform(image)
        image = (image - self.mean) / self.deviation
        if image.shape[1:] != (self.size, self.size):
            image = functional.interpolate(image[None], self.size, mode="bilinear")[0]
        if len(image) != self.channels:
            image = image.mean(0, keepdim=True).expand(self.channels, -1, -1)
        return image, int(self.labels[index])


def load(
    name: str, root: str | None, size: int, channels: int, augment: Choice = False, classes: int | None = None
) -> dict[str, Dataset]:
    """The training set, and the test set as ``val``. ``classes`` is how many the model can tell apart."""
    require_choice("data.name", name, SOURCES)
    require_counts("data", size=size, channels=channels)
    source, changes = SOURCES[name], augmentations(augment, _shifted)
    folder = _default_folder(source) if root is None else require_path("data.root", root, f"a folder of {name}'s files")
    datasets: dict[str, Dataset] = {}
    for split, stems in source.files.items():
        paths = [_require_file(folder, source, stem) for stem in stems]
        images, labels = _read_cifar(paths) if name == "cifar10" else _read_idx_pair(*paths)
        require_classes(str(paths[-1]), int(labels.max()) + 1, classes)
        datasets[split] = ByteImages(images, labels, source, size, channels, changes if split == "train" else ())
    return datasets


def _shifted(image: Tensor) -> Tensor:
    top, left = torch.randint(2 * SHIFT + 1, (2,)).tolist()
    height, width = image.shape[1:]
    return functional.pad(image, (SHIFT,) * 4)[:, top : top + height, left : left + width]


def _read(path: Path, reader: Callable[[Path], Any]) -> Any:
    from torchvision.datasets.utils import extract_archive

    shed_library_pages()
    try:
        with tempfile.TemporaryDirectory() as folder:
            if path.suffix != ".gz":
                return reader(path)
            extract_archive(path, folder)
            return reader(Path(folder, path.stem))
    except (OSError, EOFError, ValueError, TypeError, RuntimeError, AssertionError, KeyError, zlib.error) as error:
        if "memory" in str(error):
            raise
        raise ConfigError(f"{path} cannot be read ({str(error) or 'wrong format'}). Fetch the file again.") from None


def _read_idx_pair(images_path: Path, labels_path: Path) -> tuple[Tensor, Tensor]:
    from torchvision.datasets import mnist

    images, labels = _read(images_path, mnist.read_image_file), _read(labels_path, mnist.read_label_file)
    if len(images) != len(labels):
        raise ConfigError(
            f"{images_path} has {len(images)} images but {labels_path} has {len(labels)} labels. Fetch both again."
        )
    return images.unsqueeze(1), labels


def _read_cifar(paths: list[Path]) -> tuple[Tensor, Tensor]:
    pixels, labels = bytearray(), []
    for path in paths:
        images, batch_labels = _read(path, _cifar_batch)
        pixels += numpy.ascontiguousarray(images).data
        labels += batch_labels
    return torch.frombuffer(pixels, dtype=torch.uint8).view(-1, *CIFAR_SHAPE), torch.tensor(labels)


def _cifar_batch(path: Path) -> tuple[numpy.ndarray, list[int]]:
    from torchvision.datasets import CIFAR10

    if path.suffix == ".bin":  # a label and then the pixels, for each image
        records = numpy.memmap(path, numpy.uint8, "r").reshape(-1, 1 + 3 * 32 * 32)
        return records[:, 1:], records[:, 0].tolist()
    # One batch at a time, since torchvision holds all that it reads twice. It unpickles only what has the right MD5.
    own = [entry for entry in CIFAR10.train_list + CIFAR10.test_list if entry[0] == path.name]
    try:
        batch = type("Batch", (CIFAR10,), {"base_folder": "", "train_list": own, "test_list": []})(path.parent)
    except RuntimeError:
        raise ValueError("it, or batches.meta beside it, is not CIFAR-10's own by its checksum") from None
    return batch.data.transpose(0, 3, 1, 2), batch.targets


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
    cache = cache_folder() / "data"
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
