"""Kernels that take addresses, and a script's own streams, where copies run beside them."""

import copy
import functools
from contextlib import nullcontext

import pytest
import standin
import torch
from foreign_kernels import WAYS, train
from torch import nn

from tightfit.engine import Unsupported, fit

pytestmark = pytest.mark.gpu
expected = functools.cache(train)


@pytest.mark.skipif(not standin.is_active(), reason="its kernel runs on the host, in the stand-in's memory")
@pytest.mark.parametrize("way", WAYS)
def test_a_kernel_meets_no_copy_in_flight(way):
    assert torch.equal(train(way, "cuda", budget="50%"), expected("triton", "cuda"))


class Branches(nn.Module):
    """Backward runs each operator on the stream that its forward had."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.side = nn.Linear(256, 256), nn.Linear(256, 256), torch.cuda.Stream()

    def forward(self, x):
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with self.side:
            right = self.right(x).tanh()
        x.record_stream(self.side)
        left = self.left(x).tanh()
        main.wait_stream(self.side)
        right.record_stream(main)
        return left + right


def prefetched(batches):
    side = torch.cuda.Stream()
    for batch in batches:
        with torch.cuda.stream(side):
            batch = batch.to("cuda", non_blocking=True).float().div_(255)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        yield batch


@pytest.mark.parametrize("block", [Branches, functools.partial(nn.Linear, 256, 256)], ids=["model", "loader"])
def test_a_script_may_have_streams_of_its_own(block):
    def run(**how):
        torch.manual_seed(0)
        model = nn.Sequential(*(block() for _ in range(4))).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with fit(model, **how) if how else nullcontext():
            for x in prefetched(torch.randint(255, (5, 256, 256), dtype=torch.uint8).pin_memory()):
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])

    assert torch.equal(run(budget="35%"), run())


def test_a_cuda_graph_is_refused():
    with fit(nn.Linear(8, 8).cuda()), pytest.raises(Unsupported, match="CUDA graph"):
        torch.cuda.CUDAGraph.capture_begin(None)


@pytest.mark.real_gpu("Triton")
@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("how", [{"budget": "40%"}, {"strategy": "checkpoint"}], ids=["auto", "checkpoint"])
def test_tritons_compiled_kernels_are_operators(is_whole, how):
    def run(**how):
        torch.manual_seed(0)
        layers = (nn.Linear(512, 2048), nn.GELU(), nn.Dropout(0.1), nn.Linear(2048, 512), nn.LayerNorm(512))
        model = nn.Sequential(*(copy.deepcopy(nn.Sequential(*layers)) for _ in range(6))).cuda()
        for module in [model] if is_whole else model:
            module.compile()
        with fit(model, torch.optim.SGD(model.parameters(), 0.01), **how) as fitted:
            for x in torch.rand(5, 4096, 512):
                fitted.step(lambda x: model(x).square().mean(), x.cuda())
            (kind,) = fitted._controller.plans.kinds.values()
        assert any(operator.name.startswith("inductor.triton_") for operator in kind.traces[0].operators)
        return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])

    assert torch.equal(run(**how), run(strategy="none"))
