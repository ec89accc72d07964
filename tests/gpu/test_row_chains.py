"""On CUDA too, a loss in tiles has the bits of the whole one."""

import pytest
import standin
import torch
from harness import assert_identical, train_fitted
from row_chains import LOSSES, assert_same_bits, run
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
