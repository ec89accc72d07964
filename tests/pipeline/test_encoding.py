"""What stages send to one another is JSON, and reading it can run nothing that a peer names."""

import enum
import json
import sys
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

from tightfit.engine.pipeline.partial.encoding import NotData, decode, encode
from tightfit.engine.spec.errors import Unsupported

Pair = namedtuple("Pair", "first second")


class Split(enum.IntEnum):
    TRAIN = 1


@dataclass(frozen=True, slots=True)
class Frozen:
    name: str
    parts: list


class Tokenized(UserDict):
    pass


class Closing:
    def __del__(self):
        pass


def sent(value, **options):
    tensors = []
    text = json.dumps(encode(value, lambda tensor: tensors.append(tensor) or len(tensors) - 1, **options))
    return decode(json.loads(text), tensors.__getitem__)


VALUES = [
    [None, True, 2**70, -0.0, float("inf"), "é\ud800", b"\x00\xff", 1j, slice(1, None, 2), range(3)],
    {1: (2, [3]), (4, 5): {6}, "x": frozenset({7})},
    [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1], maxlen=2), SimpleNamespace(a=1), Path("a/b")],
    [Pair(1, 2), Split.TRAIN, Frozen("a", [1]), Tokenized(ids=[1])],
    [torch.Size([2, 3]), torch.bfloat16, torch.sparse_coo, torch.channels_last, torch.device("cuda", 1)],
    [torch.ones(2).max(0), torch.nn.utils.rnn.pack_sequence([torch.ones(2)])],
    [numpy.arange(6, dtype="int16").reshape(2, 3).T, numpy.float32(0.1), numpy.array(["a", "bc"]), numpy.zeros(0)],
    [numpy.array([[1], None], dtype=object), numpy.array(3), numpy.str_("a")],
    [KeyError("missing"), torch.linalg.LinAlgError("singular")],
]


@pytest.mark.parametrize("value", VALUES)
def test_data_arrives_with_its_types(value):
    arrived = sent(value)
    assert (repr(arrived), list(map(type, arrived))) == (repr(value), list(map(type, value)))


def test_an_object_that_occurs_twice_is_still_one():
    shared = []
    shared.append({"outer": shared})
    first, second = sent((shared, shared))
    assert first is second is first[0]["outer"]


@pytest.mark.parametrize(
    "value", [print, lambda: 1, Frozen, sys.stdout, iter([]), Closing(), torch.Generator(), torch.nn.ReLU()], ids=type
)
def test_what_is_more_than_data_is_not_sent(value):
    with pytest.raises(NotData, match=type(value).__name__):
        sent([value])
    (stand_in,) = sent([value], lenient=True)
    with pytest.raises(Unsupported, match=type(value).__name__):
        stand_in.anything()


@pytest.mark.parametrize(
    "tree",
    [
        ["object", "builtins:print", 0, ["called"], {}],
        ["object", "functools:partial", 0, [], {}],
        ["object", f"{__name__}:Closing", 0, [], {}],
        ["object", "colorsys:Anything", 0, [], {}],
        ["enum", "builtins:int", "1"],
        ["constant", "load"],
    ],
)
def test_a_message_that_names_code_is_refused_and_imports_nothing(tree):
    loaded = set(sys.modules)
    with pytest.raises(Unsupported):
        decode(tree, None)
    assert set(sys.modules) == loaded
