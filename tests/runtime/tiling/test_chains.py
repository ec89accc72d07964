"""A loss in tiles has the bits of the whole one, in one copy of the logits."""

import pytest
import torch
from row_chains import LOSSES, assert_same_bits, head, plain, run, runtime_on
from torch.nn import functional as F

from tightfit.engine.runtime.operators import describe
from tightfit.engine.runtime.tiling import ends, exactness

HALVES = [None, torch.bfloat16]


@pytest.mark.parametrize("autocast", HALVES)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_in_tiles_has_the_same_bits_and_holds_one_copy_of_the_logits(name, autocast):
    ours, whole = (run(LOSSES[name], in_tiles, autocast) for in_tiles in (True, False))
    assert_same_bits(ours.tensors, whole.tensors)
    assert ours.copies < 1.9 < whole.copies


@pytest.mark.parametrize("autocast", HALVES)
@pytest.mark.parametrize("name", ["plain", "shifted", "soft_capped"])
def test_with_split_products_the_logits_never_exist(name, autocast):
    ours, whole = run(LOSSES[name], True, autocast, products=True), run(LOSSES[name], False, autocast)
    tolerance = 1e-2 if autocast else 1e-5
    for got, expected in zip(ours.tensors, whole.tensors, strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()
    assert ours.copies < 0.9


def test_class_weights_are_exact_where_the_kernel_fuses_the_weighing(monkeypatch):
    monkeypatch.setattr(ends, "weighs_before_adding", lambda *_: False)
    ours, whole = (run(LOSSES["weighted"], in_tiles) for in_tiles in (True, False))
    assert_same_bits(ours.tensors, whole.tensors)
    assert ours.copies < 1.9


@pytest.mark.parametrize("link", [F.silu, F.gelu, torch.sigmoid, torch.erf, lambda z: z.add(z * 3, alpha=0.3)])
def test_a_kernel_that_rounds_by_position_keeps_its_bits(link):
    ours, whole = (run(lambda z, y: plain(link(z), y), in_tiles, tiles=8) for in_tiles in (True, False))
    assert_same_bits(ours.tensors, whole.tensors)


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_validation_runs_in_tiles(without_gradients, products):
    layer, inputs, labels = head()

    def score():
        with without_gradients():
            logits = layer(inputs)
            return [LOSSES["shifted"](logits, labels), logits.argmax(-1)]

    with runtime_on(products=products) as runtime:
        ours = score()
    torch.testing.assert_close(ours, score(), rtol=1e-6 * products, atol=0)
    assert runtime.ledger.peak_bytes < (1.4 - products) * labels.numel() * layer.out_features * 4


def test_a_label_out_of_range_raises_what_pytorch_raises():
    with pytest.raises(IndexError, match="out of bounds"):
        run(lambda z, y: plain(z, y + 2000), True)


def test_a_kernel_is_tried_whatever_the_scripts_default_device():
    call = describe(torch.ops.aten.sqrt.default), (torch.ones(2, 2, dtype=torch.float64),), {}
    exactness._is_same_anywhere.cache_clear()
    with torch.device("meta"):
        assert exactness.is_elementwise_exact(*call)
