"""Each failure here names a private part of PyTorch's memory handling that a new release has changed."""

import pytest
import torch

from tightfit.engine.compat import kernel_kinds, memory


@pytest.mark.skipif(not memory.CAN_SWAP, reason="this PyTorch cannot repoint a storage")
def test_two_storages_exchange_their_memory():
    zeros, ones = torch.zeros(4), torch.ones(4)
    memory.swap(zeros.untyped_storage(), ones.untyped_storage())
    assert zeros.eq(1).all() and ones.eq(0).all()


@pytest.mark.skipif(not memory.CAN_BAR, reason="this PyTorch cannot bar a storage for a while")
def test_a_barred_storage_raises_until_the_bar_is_lifted():
    tensor = torch.ones(4)
    memory.bar_access(tensor.untyped_storage(), "it has left")
    with pytest.raises(RuntimeError, match="it has left"):
        tensor.sum()
    memory.bar_access(tensor.untyped_storage(), None)
    assert tensor.sum() == 4


def test_the_allocator_takes_settings_and_tells_them_back():
    memory.set_allocator_settings("expandable_segments:False")
    assert memory.allocator_settings() in (None, "expandable_segments:False")


def test_a_convolution_names_its_kernel():
    options = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    assert (
        memory.convolution_backend(torch.ones(1, 1, 4, 4).double(), torch.ones(1, 1, 3, 3).double(), options)
        == "Slow2d"
    )


def test_the_operators_that_are_priced_by_name_exist():
    names = {*kernel_kinds.MATMULS, *kernel_kinds.STRIDED, kernel_kinds.SOFTMAX_GRADIENT}
    assert [
        name for name in (*names, f"{kernel_kinds.ATTENTION}_flash_attention") if not hasattr(torch.ops.aten, name)
    ] == []
