"""Results by shapes are remembered, and must still be those of the real kernels."""

import pytest
import torch

from tightfit.engine.profiling.gpu_operators import GpuOperators
from tightfit.engine.profiling.shape_only import ShapeOnly
from tightfit.engine.runtime.estimates import Estimate
from tightfit.engine.runtime.operators import describe

aten = torch.ops.aten


@pytest.fixture(scope="module")
def by_shapes():
    shapes = ShapeOnly(None, as_on_gpu=True)
    return lambda operator, *args: shapes.result(describe(operator), args, {}, Estimate(0, 0))


def test_calls_that_differ_only_in_a_scalars_type_or_in_strides_get_their_own_results(by_shapes):
    flags = torch.ones(1024, 1024, dtype=torch.bool)
    for tensor, scalar in [(flags, True), (flags, 1), (flags, 1.0), (flags.t(), 1.0)] * 2:
        ours, real = by_shapes(aten.mul.Tensor, tensor, scalar), tensor * scalar
        assert (ours.shape, ours.stride(), ours.dtype) == (real.shape, real.stride(), real.dtype)


def test_each_call_gets_a_new_storage_or_its_own_argument(by_shapes):
    first, second = torch.ones(2, 2**18).unbind()
    made = [by_shapes(aten.neg.default, tensor) for tensor in (first, second)]
    assert made[0].untyped_storage() is not made[1].untyped_storage()
    assert by_shapes(aten.neg_.default, first) is first and by_shapes(aten.neg_.default, second) is second


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_product_of_experts_is_not_computed_in_any_type(by_shapes, dtype):
    tokens, experts = torch.ones(64, 512, dtype=dtype), torch.ones(4, 512, 256, dtype=dtype)
    result = by_shapes(aten._grouped_mm.default, tokens, experts, torch.tensor([16, 32, 48, 64], dtype=torch.int32))
    assert (result.shape, result.dtype) == ((64, 256), dtype)


def test_a_large_mask_is_taken_to_choose_every_row(by_shapes):
    table = torch.ones(2**12, 2**9)
    assert by_shapes(aten.index.Tensor, table, [torch.zeros(2**12, dtype=torch.bool)]).shape == table.shape


def test_a_norm_with_16_bit_weights_runs_in_float32_as_under_a_gpus_autocast():
    with torch.autocast("cpu", torch.bfloat16), GpuOperators(None):
        assert torch.nn.LayerNorm(4, dtype=torch.bfloat16)(torch.ones(2, 4).bfloat16()).dtype is torch.float32
