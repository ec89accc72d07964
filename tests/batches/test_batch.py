from collections import UserDict, namedtuple

import pytest
import torch

from tightfit.engine.batches.batch import Batch, growth
from tightfit.engine.spec.errors import ConfigError

Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize(("samples", "count"), [(8, 3), (10, 4), (5, 5), (2, 4)])
def test_pieces_are_those_of_tensor_split(samples, count):
    values = torch.arange(samples)
    pieces = Batch([values, values + 1], samples).split(count)
    expected = [piece.tolist() for piece in values.tensor_split(count) if len(piece)]
    assert [piece.data[0].tolist() for piece in pieces] == expected
    assert [piece.samples for piece in pieces] == list(map(len, expected))


def test_nested_values_are_split_and_shared_ones_are_kept():
    rows = torch.arange(3)
    data = UserDict(
        keys=["a", "b", "c"],
        inner={"pair": Pair(rows, rows * 2), "three": (rows, rows, rows)},
        images=[torch.zeros(n, 2) for n in (4, 5, 6)],
        mask=torch.ones(1, 7),
        scale=0.5,
        absent=None,
    )
    last = Batch(data, 3).split(2)[1].data
    assert isinstance(last, UserDict) and last["keys"] == ["c"] and data["keys"] == ["a", "b", "c"]
    assert last["inner"]["pair"].right.tolist() == [4]
    assert [part.tolist() for part in last["inner"]["three"]] == [[2]] * 3
    assert [image.shape for image in last["images"]] == [(6, 2)]
    assert (last["mask"].shape, last["scale"], last["absent"]) == ((1, 7), 0.5, None)


def test_a_collate_function_may_drop_samples():
    assert [piece.samples for piece in Batch([torch.zeros(3), torch.zeros(3)], 4).split(2)] == [2, 1]


def test_a_tensor_without_samples_first_is_named():
    with pytest.raises(ConfigError, match=r"batch\['tokens'\].*\[35, 4\]"):
        Batch({"tokens": torch.zeros(35, 4), "label": torch.zeros(4)}, 4).split(2)


def test_growth_allows_for_attention_and_is_against_the_closest_batch():
    def dimensions(samples, length):
        return Batch(torch.zeros(samples, length), samples).dimensions

    assert growth(dimensions(3, 9), [dimensions(4, 10)]) == 1
    assert growth(dimensions(8, 10), [dimensions(4, 10), dimensions(1, 1)]) == 2
    assert growth(dimensions(4, 30), [dimensions(4, 10)]) == 9
    assert growth(dimensions(1, 1), []) == float("inf")
