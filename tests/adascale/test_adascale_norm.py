"""``squared_norm`` on every layout: its value, its bits and its scratch memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tightfit.engine.adascale.norm import squared_norm

LAYOUTS = {
    "scalar": lambda: torch.randn(()),
    "empty": lambda: torch.randn(0, 3),
    "ragged rows": lambda: torch.randn(2001, 1001),
    "transposed": lambda: torch.randn(2001, 1001).t(),
    "strided": lambda: torch.randn(2000, 2000)[:, ::2],
    "channels last": lambda: torch.randn(64, 64, 9, 9).to(memory_format=torch.channels_last),
    "float16": lambda: (300 * torch.randn(2**21)).half(),
    "bfloat16": lambda: torch.randn(2**21).bfloat16(),
    "complex": lambda: torch.randn(9000, dtype=torch.complex64),
    "repeated sparse rows": lambda: torch.sparse_coo_tensor(
        torch.randint(900, (1, 2000)), torch.randn(2000, 700), check_invariants=True
    ),
    "coalesced sparse": lambda: torch.randn(90, 90).relu().to_sparse(),
    "empty sparse": lambda: torch.zeros(3, 3).to_sparse(),
}


class LargestAllocation(TorchDispatchMode):
    def __init__(self, known):
        super().__init__()
        self.known, self.bytes = storage(known).data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and storage(result).data_ptr() != self.known:
            self.bytes = max(self.bytes, storage(result).nbytes())
        if func is torch.ops.aten.linalg_vector_norm.default and kwargs["dtype"] != args[0].dtype:
            self.bytes = max(self.bytes, args[0].numel() * kwargs["dtype"].itemsize)  # the kernel widens a copy
        return result


def storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_value_is_right_and_takes_little_memory(layout):
    torch.manual_seed(0)
    tensor = LAYOUTS[layout]()
    with LargestAllocation(tensor) as largest:
        got = squared_norm(tensor)
    assert float(got) == pytest.approx(float(tensor.to_dense().abs().double().square().sum()), rel=1e-6)
    assert largest.bytes <= 2**20


def test_the_bits_depend_on_neither_alignment_nor_threads():
    values, threads = torch.randn(300_001), torch.get_num_threads()
    results = {float(squared_norm(torch.cat([torch.zeros(shift), values])[shift:])) for shift in range(4)}
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.add(float(squared_norm(values)))
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 1
