"""Read a dataset's batches, in this process or in workers.

Invariant: a batch's samples and augmentation depend only on the seed, the epoch and the batch's index, and reading it
leaves the model's generators alone. So workers, look-ahead and resuming cannot change a run.
"""

import contextlib
import itertools
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate, get_worker_info

from ..data.checks import naming_files
from ..data.corpus import padded_width
from ..data.info import data_info, row_lengths
from ..data.tokens import IGNORED
from ..memory.process import die_with_parent, peak_resident_bytes
from ..runtime.randomness import derive_seed, private_stream
from ..spec.errors import ConfigError, TightfitError, as_fault
from .batch import Batch


def split_data(data: Any, warn: Callable[[str], None]) -> tuple[Any, Any | None]:
    """The training and validation sets among what the data target returned."""
    train, val = data, None
    if isinstance(data, Mapping):
        if "train" not in data:
            raise ConfigError(f"data returned the keys {list(data)}. Name the sets `train` and, optionally, `val`.")
        train, val = data["train"], data.get("val", data.get("validation"))
        ignored = [f"`{key}`" for key in data if key not in ("train", "val", "validation")]
        if val is None and ignored:
            warn(f"Nothing is validated: data's {', '.join(ignored)} will be ignored. Name the validation set `val`.")
    for dataset in (train, val) if val is not None else (train,):
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        pair_of_sets = isinstance(dataset, tuple | list) and any(isinstance(part, Dataset) for part in dataset[:3])
        if pair_of_sets or not (indexed or isinstance(dataset, IterableDataset)):
            raise ConfigError(
                f"data returned a {type(dataset).__name__}. It must return a Dataset with a length, an "
                "IterableDataset, or a mapping with `train` and optionally `val`."
            )
    return train, val


@dataclass(frozen=True)
class Reader(Dataset[Batch | TightfitError]):
    """One dataset, cut into batches. Its own items are whole batches, so that a worker can seed each."""

    dataset: Any
    batch_size: int
    seed: int
    shuffle: bool
    _peaks: dict[int, Any] = field(default_factory=dict, compare=False)  # by count of workers, shared with them

    @property
    def worker_peak_bytes(self) -> int:
        """The most resident memory that any worker has taken."""
        return max((peak for peaks in self._peaks.values() for peak in peaks), default=0)

    def collate(self, items: list[Any], epoch: int, index: int) -> Batch:
        with private_stream(derive_seed(self.seed, "collate", epoch, index)), _reading():
            return Batch(self._collate(items), len(items))

    def _collate(self, items: list[Any]) -> Any:
        collate = _collate_fn(self.dataset)
        if collate is not None:
            return collate(items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError) as error:
            if "memory" in str(error):
                raise
            raise ConfigError(
                f"data has items that cannot be stacked into a batch ({error}). Give the dataset a `collate_fn`."
            ) from error

    def __getitem__(self, key: tuple[int, int, list[int]]) -> Batch | TightfitError:
        epoch, index, rows = key
        try:
            with private_stream(derive_seed(self.seed, "items", epoch, index)), _reading():
                fetch_many = getattr(self.dataset, "__getitems__", None)
                items = fetch_many(rows) if fetch_many else [self.dataset[row] for row in rows]
                return Batch(self._collate(items), len(rows), key)
        except TightfitError as error:
            return error  # raised in a worker, it would come back with a traceback in its message
        finally:
            if (worker := get_worker_info()) and (peaks := self._peaks.get(worker.num_workers)):
                peaks[worker.id] = max(peaks[worker.id], peak_resident_bytes())

    def read(self, places: Iterable[tuple[int, int]], workers: int) -> Iterator[Batch]:
        """The batches at the given (epoch, index) places of a dataset with a length."""
        keys = self._keys(places)
        loaded = self._in_workers(keys, workers) if workers else map(self.__getitem__, keys)
        try:
            while (batch := _next(loaded)) is not None:
                if isinstance(batch, TightfitError):
                    raise batch
                yield batch
                del batch  # or two batches are alive while the next is read
        finally:
            del loaded  # ends the workers now, even while a traceback holds this frame

    def largest_batch(self, batches: int | None = None) -> list[Batch]:
        """One that is as large as any of the first so many batches, or of all; none if rows' lengths are not known."""
        lengths = row_lengths(self.dataset)
        if lengths is None or batches == 0 or not len(lengths):
            return []
        read = numpy.asarray(self._order(0)[: None if batches is None else batches * self.batch_size])
        ranked = read[numpy.argsort(-lengths[read], kind="stable")]
        rows = ranked[: self.batch_size].tolist()
        if len(rows) > 1:  # Attention builds its mask only for a batch that has padding.
            rows[-1] = int(ranked[-1])
        batch = self[0, -1, rows]
        if isinstance(batch, TightfitError):
            raise batch
        if (info := data_info(self.dataset)).longest_target:  # which any row may have
            missing = padded_width(info.longest_target, info.context) - batch.data["labels"].shape[1]
            batch.data["labels"] = torch.nn.functional.pad(batch.data["labels"], (0, missing), value=IGNORED)
        return [batch]

    def stream(self, epoch: int) -> Iterator[list[Any]]:
        """The items of each batch in one pass over an IterableDataset."""
        with private_stream(derive_seed(self.seed, "start", epoch)), _reading():
            source = iter(self.dataset)
        for index in itertools.count():
            with private_stream(derive_seed(self.seed, "items", epoch, index)), _reading():
                items = list(itertools.islice(source, self.batch_size))
            if not items:
                return
            yield items

    def _keys(self, places: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, list[int]]]:
        for epoch, group in itertools.groupby(places, key=lambda place: place[0]):
            order = self._order(epoch)
            for _, index in group:
                yield epoch, index, list(map(int, order[index * self.batch_size : (index + 1) * self.batch_size]))

    def _order(self, epoch: int) -> Any:
        size, generator = len(self.dataset), torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
        return torch.randperm(size, generator=generator).numpy() if self.shuffle else range(size)

    def _in_workers(self, keys: Iterable[Any], workers: int) -> Iterator[Batch | TightfitError]:
        self._peaks.setdefault(workers, RawArray("q", workers))
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # the loader draws a seed, which must not come from the model's stream
        )
        # PyTorch's handler raises wherever the job is when a worker dies. Without it the next read does, between steps.
        handler, batches = signal.getsignal(signal.SIGCHLD), iter(loader)
        if signal.getsignal(signal.SIGCHLD) is not handler:
            signal.signal(signal.SIGCHLD, handler)
        return batches


@as_fault()
def _next(batches: Iterator[Batch | TightfitError]) -> Batch | TightfitError | None:
    return next(batches, None)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    with as_fault(), naming_files("data"):
        yield


def _collate_fn(dataset: Any) -> Callable[[list[Any]], Any] | None:
    """A Subset, as ``random_split`` makes, has that of the dataset underneath."""
    own = getattr(dataset, "collate_fn", None)
    return _collate_fn(dataset.dataset) if own is None and isinstance(dataset, Subset) else own


def _start_worker(_: int) -> None:
    """Outlive a signal to the whole group, which the job answers with a checkpoint, but never the job itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    die_with_parent()
