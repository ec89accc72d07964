import contextlib
import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import Subset, random_split
from toy_jobs import Augmented, Points, Streamed

from tightfit.engine.batches.iterator import BatchIterator, Position, Shard
from tightfit.engine.batches.loading import Reader, split_data
from tightfit.engine.spec.errors import ConfigError


def read(dataset, windows, shard=None, workers=0, start=(0, 0), seed=0, peek=0):
    """Each window's batches, as lists of first features."""
    with contextlib.closing(
        BatchIterator(Reader(dataset, 4, seed, True), shard or Shard(), workers, Position(*start))
    ) as iterator:
        iterator.peek(peek, limit=200)
        chosen = itertools.islice(iterator, windows)
        return [[window.take().data[0][:, 0].tolist() for _ in range(window.own)] for window in chosen]


def test_each_epoch_has_every_sample_once_in_a_new_order():
    values = [value for (batch,) in read(Points(), 12) for value in batch]
    assert sorted(values[:22]) == sorted(values[22:]) == sorted(Points().inputs[:, 0].tolist())
    assert values[:22] != values[22:] and read(Points(), 6, seed=1) != read(Points(), 6)


@pytest.mark.parametrize("dataset", [Augmented(), Streamed(Augmented)], ids=["indexed", "streamed"])
def test_workers_peeking_and_the_start_change_no_batch(dataset):
    whole = read(dataset, 9)
    assert read(dataset, 9, workers=2) == whole
    assert read(dataset, 9, peek=3) == whole
    assert read(dataset, 2, start=(1, 1)) == whole[7:]


@pytest.mark.parametrize("dataset", [Augmented(), Streamed(Augmented)], ids=["indexed", "streamed"])
def test_replicas_take_batches_in_turn(dataset):
    whole = read(dataset, 3, Shard(accumulate=4))
    assert list(map(len, whole)) == [4, 2, 4]
    for replica in range(4):
        assert read(dataset, 3, Shard(1, replica, 4)) == [window[replica::4] for window in whole]


@pytest.mark.parametrize("workers", [0, 1])
def test_reading_leaves_the_models_generators_alone(workers):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()

    before = states()
    read(Augmented(), 2, workers=workers)
    assert states() == before


def test_a_workers_message_arrives_without_a_traceback():
    class Broken(Points):
        def __getitem__(self, index):
            raise ConfigError("cat.png is not an image.")

    with pytest.raises(ConfigError, match=r"^cat.png is not an image.$"):
        read(Broken(), 1, workers=1)


@pytest.mark.parametrize(
    ("keys", "named"),
    [("valid test", "`valid`, `test`"), ("test", "`test`"), ("val test", None), ("validation", None), ("", None)],
)
def test_sets_that_are_ignored_are_named_where_nothing_is_validated(keys, named):
    warnings = []
    split_data(dict.fromkeys(["train", *keys.split()], Points()), warnings.append)
    assert [named in warning and "`val`" in warning for warning in warnings] == [True] * bool(named)


def test_a_subset_is_collated_as_the_dataset_underneath():
    dataset = Points()
    dataset.collate_fn = len
    part = Subset(random_split(dataset, [12, 10])[0], range(8))
    assert Reader(part, 4, 0, False)[0, 0, [0, 1, 2]].data == 3
