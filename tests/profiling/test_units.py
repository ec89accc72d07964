"""Blocks are found in models as people write them."""

import pytest
import torch
from harness import hard_case, train_fitted
from torch import nn

from tightfit.engine import ConfigError
from tightfit.engine.profiling.units import find_regions, find_units


def names(model, find=find_units):
    return [unit.name for unit in find(model)]


def test_a_resnets_units_are_its_blocks_and_what_lies_between():
    from torchvision.models import resnet18

    with torch.device("meta"):
        found = names(resnet18())
    assert found == ["conv1", "bn1", *(f"layer{i}.{j}" for i in range(1, 5) for j in range(2)), "fc"]


def test_a_transformer_is_found_inside_its_wrappers():
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    model = nn.ModuleDict({"body": nn.TransformerEncoder(layer, 3), "head": nn.Linear(16, 2)})
    assert names(model) == ["body.layers.0", "body.layers.1", "body.layers.2", "head"]
    assert names(model, find_regions)[:3] == [f"body.layers.0.{name}" for name in ("self_attn", "linear1", "linear2")]


def test_a_lone_layer_is_one_unit():
    assert names(nn.Linear(2, 2)) == ["Linear"]


def test_more_slices_than_units_is_an_error_that_gives_the_count():
    with pytest.raises(ConfigError, match="10 units"):
        train_fitted(*hard_case("inplace_bn", steps=1), "offload", slices=11)


def test_more_slices_take_less_memory():
    case = hard_case("structured_io", steps=1, batch_size=2)
    one, two, eight = (train_fitted(*case, "offload", slices=count).tensor_peak for count in (1, 2, 8))
    assert eight < 0.7 * two and two < one
