from collections import OrderedDict, UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import make_dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from tightfit.engine.batches.containers import map_tensors, tensors_by_keys, tensors_in


class Wrapping(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def batch_encoding(**items):
    return pytest.importorskip("transformers").BatchEncoding(items)


KINDS = [
    *(dict, OrderedDict, UserDict, Wrapping, batch_encoding, SimpleNamespace),
    namedtuple("Named", "x y"),
    make_dataclass("Frozen", "xy", frozen=True),
    make_dataclass("Slotted", "xy", slots=True),
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_tensors_are_found_and_replaced_in_a_copy_of_the_same_kind(kind):
    batch = kind(x=torch.tensor(1), y=["text", (torch.tensor(2), None)])
    doubled = map_tensors(batch, lambda tensor: tensor * 2)
    assert type(doubled) is type(batch)
    assert list(map(int, tensors_in(doubled))) == [2, 4] and list(map(int, tensors_in(batch))) == [1, 2]


def test_a_mapping_that_cannot_be_changed_becomes_a_dict():
    assert map_tensors(MappingProxyType({"x": torch.tensor(1)}), int) == {"x": 1}


def test_a_tensor_is_named_by_the_keys_that_lead_to_it():
    assert [keys for keys, _ in tensors_by_keys({"a": [None, torch.ones(1)], "b": torch.ones(1)})] == [("a", 1), ("b",)]
