"""On CUDA too, a loss in tiles has the bits of the whole one, and a layer in tiles agrees with it to rounding."""

import pytest
import standin
import torch
from harness import assert_identical, train_fitted
from row_chains import CHANNEL_LOSSES, LOSSES, MLPS, assert_same_bits, assert_same_to_rounding, rule_for, run, run_layer
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.gpu

# Softmax has a kernel for short rows, one for rows that fit in shared memory, and one for the rest.
OTHER_KERNELS = pytest.mark.real_gpu("softmax's kernels for long rows")
CLASSES = [1003, *(pytest.param(classes, marks=OTHER_KERNELS) for classes in (8191, 50257, 128256))]
# The stand-in computes on the CPU, so its logits are smaller.
VOCABULARY = 16381 if standin.is_active() else 50257


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", CLASSES)
def test_every_loss_has_the_same_bits_and_holds_one_copy_of_the_logits(classes, autocast):
    faults = {}
    for name, loss in LOSSES.items():
        ours, whole = (run(loss, split, autocast, (3, 701, 8, classes), "cuda") for split in (True, False))
        try:
            assert_same_bits(ours.tensors, whole.tensors)
            # With class weights, the kernel is given a square of the rows, which must be the smaller.
            assert ours.copies < 1.9 or ("weighted" in name and classes < 50257)
        except AssertionError as error:
            faults[name] = str(error)[:300]
    assert faults == {}


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_with_split_products_the_logits_never_exist(autocast):
    shape = (3, 701, 8, VOCABULARY)
    ours, whole = (run(LOSSES["shifted"], split, autocast, shape, "cuda", products=True) for split in (True, False))
    for got, expected in zip(ours.tensors, whole.tensors, strict=True):
        assert (got - expected).norm() <= (1e-2 if autocast else 1e-5) * expected.norm()
    assert ours.copies < 0.9


@pytest.mark.parametrize("name", CHANNEL_LOSSES)
def test_a_loss_over_channels_gives_the_gradient_s_bits(name):
    """The loss itself is added up by atomics, in no fixed order."""
    logits, labels = torch.randn(3, 70, 31, 37, device="cuda"), torch.randint(70, (3, 31, 37), device="cuda")
    rules, loss = (rule_for(channels=[70], products=False), None), lambda z: CHANNEL_LOSSES[name](z, labels)
    ours, whole = (run_layer(nn.Tanh(), logits, rule, loss) for rule in rules)
    assert_same_to_rounding(ours.tensors, whole.tensors)
    assert torch.equal(ours.tensors[1], whole.tensors[1]) or name == "weighted"  # which divides by such a sum
    assert ours.sweeps


@pytest.mark.parametrize("name", ["adapted", "normed", "convolutions"])
def test_a_layer_s_inner_tensors_never_exist(name):
    convolutions = nn.Sequential(nn.Conv1d(4, 200, 3), nn.ReLU(), nn.ConvTranspose1d(200, 4, 3))
    layer = (MLPS[name](4, 200) if name in MLPS else convolutions).cuda()
    inputs = torch.randn((2, 1001, 4) if name in MLPS else (2, 4, 1001), device="cuda")
    ours, whole = (run_layer(layer, inputs, rule) for rule in (rule_for(200, (200, 4, 3), tiles=32), None))
    assert_same_to_rounding(ours.tensors, whole.tensors, 1e-2)  # cuDNN computes in TF32.
    assert ours.peak < 0.3 * whole.peak


class Head(nn.Linear):
    def __init__(self):
        super().__init__(32, VOCABULARY)

    def forward(self, features, labels):
        return F.cross_entropy(super().forward(features).float().flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_share_below_one_operator_s_size_trains_to_the_same_bits(autocast):
    batches = [{"features": torch.randn(2, 1024, 32), "labels": torch.randint(VOCABULARY, (2, 1024))} for _ in range(3)]
    none = train_fitted(Head, batches, "none", device="cuda", autocast=autocast)
    ours = train_fitted(Head, batches, "auto", "45%", device="cuda", autocast=autocast)
    assert_identical(ours, none)
    assert ours.tensor_peak <= 0.45 * none.tensor_peak
