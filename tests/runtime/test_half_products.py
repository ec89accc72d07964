import pytest
import torch

from tightfit.engine.memory.select import select_device
from tightfit.engine.runtime.estimates import Estimate
from tightfit.engine.runtime.half_products import stand_in
from tightfit.engine.runtime.operators import describe


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_stand_in_agrees_with_the_kernel_and_times_it(has_bias):
    left, right, bias = torch.randn(520, 530).half(), torch.randn(515, 530).half().t(), torch.randn(515).half()
    operator = torch.ops.aten.addmm.default if has_bias else torch.ops.aten.mm.default
    args, estimate, device = (bias, left, right)[not has_bias :], Estimate(0, 0), select_device("cpu")
    result = stand_in(describe(operator), args, estimate, device)
    device.close()
    torch.testing.assert_close(result, operator(*args), rtol=1e-2, atol=0.1)
    assert estimate.seconds > 0
