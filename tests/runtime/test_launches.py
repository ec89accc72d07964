"""Kernels that take addresses: from Triton or ctypes, in a C++ extension, or in an operator that declares nothing."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from foreign_kernels import LIBRARIES, WAYS, WIDTH, Sgd, build_extension, extension, in_cpp, train
from torch import nn
from torch.nn import functional as F

from tightfit.engine import fit
from tightfit.engine.memory import disk
from tightfit.engine.profiling.update_size import elementwise_bytes, update_bytes
from tightfit.engine.runtime.tiling import rule
from tightfit.engine.spec.errors import Unsupported

STRATEGIES = {
    "auto": {"budget": "50%"},
    "checkpoint": {"strategy": "checkpoint"},
    "offload": {"strategy": "offload", "slices": 3},
    "region": {"strategy": "region", "budget": "90%"},
    "dtr": {"strategy": "dtr", "budget": "90%"},
}
expected = functools.cache(train)


@pytest.fixture
def copied(monkeypatch):
    """An absent tensor has no address, as behind a GPU."""
    monkeypatch.setattr(disk, "CAN_SWAP", False)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("strategy", ["auto", "checkpoint"])
def test_a_kernel_gives_what_it_gives_without_a_budget(copied, way, strategy):
    assert torch.equal(train(way, **STRATEGIES[strategy]), expected(way))


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_kernel_is_exact_in_steps_that_the_block_takes(way, strategy):
    assert torch.equal(train(way, is_driven=True, **STRATEGIES[strategy]), expected(way))


@pytest.mark.parametrize("way", ["triton", "extension"])
def test_a_kernel_is_exact_under_a_mode(mode_hook, copied, way):
    assert torch.equal(train(way, **STRATEGIES["dtr"]), expected(way))


def planned(model, step, **how):
    with fit(model, torch.optim.SGD(model.parameters(), 0.01), **how) as fitted:
        for _ in range(4):
            fitted.step(step, torch.ones(256, WIDTH))
        return next(iter(fitted._controller.plans.kinds.values())), fitted._controller.runtime.ledger.replay_seconds


@pytest.mark.parametrize("way", ["triton", "extension", "operator"])
def test_what_a_kernel_only_reads_is_still_recomputed(way):
    def loss(x):
        for layer in model:
            hidden, result = layer(x).exp(), torch.zeros_like(x)
            WAYS[way](result, hidden, 1.0)
            read.append(hidden)
            x = hidden.log() + result.log()
        return x.mean()

    model, read = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))), []
    kind, _ = planned(model, lambda x: (read.clear(), loss(x))[1], strategy="checkpoint")
    trace = kind.decision.problem.trace_of(kind.decision.plan)
    kernels = [(at, operator) for at, operator in enumerate(trace.operators) if operator.is_opaque]
    assert kind.misses == 0 and len(kernels) == 4
    for at, operator in kernels:
        result, hidden = operator.reads
        assert trace.recipe(hidden, at + 1) and not trace.recipe(result, at + 1)


@pytest.mark.parametrize("way", ["triton", "extension"])
def test_an_optimizer_of_kernels_holds_few_weights_at_once(copied, way):
    def add(target, source, scale):
        WAYS[way](target, source, scale) if way == "extension" else launch(target, source)
        most.append(sum(value.locks > 0 for value in fitted._controller.runtime.storages.values()))

    def launch(*tensors):
        for tensor in tensors:
            tensor.data_ptr()

    model, most = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(20))), []
    with fit(model, Sgd(model.parameters(), add), strategy="offload", slices=20) as fitted:
        fitted.step(lambda x: model(x).mean(), torch.ones(8, WIDTH))
    assert len(most) == 40 and max(most) <= 12


def test_an_address_that_is_kept_stays_good_and_is_given_up_with_it(copied):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    with fit(model, torch.optim.SGD(model.parameters(), 0.01), strategy="offload", slices=6) as fitted:
        step = functools.partial(fitted.step, lambda x: model(x).mean(), torch.ones(8, WIDTH))
        step()
        table = torch.tensor([model[3].weight.data_ptr()])
        kept = model[2].weight.data_ptr()
        step(), step()
        values = [fitted._controller.runtime.storages.value_of(layer.weight) for layer in model[2:4]]
        assert [kept, int(table)] == [value.payload.storage.data_ptr() for value in values]
        del kept
        model[0].weight.data_ptr()
        step(), step()
        assert [value.resident for value in values] == [False, True]


def train_with(step, before=lambda model: None, **how):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    before(model)
    with fit(model, **how) if how else nullcontext():
        for x in torch.rand(5, 256, WIDTH):
            step(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def test_an_extension_may_make_tensors_and_keep_them(copied):
    def halved(x):
        result = torch.zeros_like(x)
        torch.cat([x] * 4)
        in_cpp(result, x, 0.5)
        if not kept:
            kept.append(torch.ones_like(x))
        in_cpp(kept[0], x, 0.1)
        in_cpp(result, kept[0], 0.1)
        return result

    def step(model, x):
        for layer in model:
            x = layer(x) * call(halved, x.detach()).tanh()
        return x.mean()

    call, results = extension().call, []  # The name is bound before the block.
    for how in ({}, {"budget": "55%"}, STRATEGIES["checkpoint"]):  # The first call takes more than half by itself.
        kept = []
        results.append(train_with(step, **how))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_method_that_is_no_builtin_function_is_exact(copied, monkeypatch):
    """Nor are the functions of nanobind and Cython."""
    monkeypatch.setitem(WAYS, "method", lambda *args: extension().Caller().call(in_cpp, *args))
    assert torch.equal(train("method", **STRATEGIES["checkpoint"]), expected("extension"))


@pytest.mark.parametrize("kept", ["weight", "other"])
def test_an_extension_may_keep_a_tensor_from_before_the_block(copied, kept):
    def before(model):
        tensor = model[0].weight if kept == "weight" else torch.ones(WIDTH, WIDTH)
        held[:] = tensor, torch.full_like(tensor, 0.01), torch.zeros_like(tensor, requires_grad=True)
        held[2].grad = tensor  # which C++ then holds

    def step(model, x):
        for layer in model:
            x = layer(x) * (x @ held[0].detach().clone()).tanh()
        extension().call(lambda: in_cpp(held[0], held[1], 1.0))
        return x.mean()

    held, strategy = [], STRATEGIES["offload" if kept == "weight" else "checkpoint"]
    assert torch.equal(train_with(step, before), train_with(step, before, **strategy))


def test_weights_that_autograd_holds_from_before_the_block_can_leave(copied):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm([WIDTH, WIDTH])) for _ in range(4)))
    x = torch.ones(WIDTH, WIDTH)
    model(x).mean().backward()
    held = model(x)
    with fit(model, torch.optim.SGD(model.parameters(), 0.01), strategy="offload", slices=4) as fitted:
        fitted.step(lambda x: model(extension().call(torch.clone, x)).mean(), x)
        values = fitted._controller.runtime.storages.values()
        assert held.requires_grad and not any(value.payload.exposed for value in values if value.nbytes == x.nbytes)


@pytest.mark.parametrize("way", ["triton", "extension"])
def test_a_kernel_on_another_thread_is_refused_where_its_write_would_be_lost(monkeypatch, way):
    monkeypatch.setitem(WAYS, "thread", lambda *args: pool.submit(WAYS[way], *args).result())
    extension()
    with ThreadPoolExecutor(1) as pool, pytest.raises(Unsupported, match="A kernel on another thread"):
        train("thread", **STRATEGIES["checkpoint"])


def test_tvm_ffi_is_told_to_ask_python_for_addresses(monkeypatch):
    monkeypatch.delenv(name := "TVM_FFI_SKIP_DLPACK_C_EXCHANGE_API", raising=False)
    with fit(nn.Linear(WIDTH, WIDTH), strategy="checkpoint"):
        assert os.environ[name] == "1"
    assert name not in os.environ


def test_the_attributes_of_tensor_can_still_be_listed_as_dynamo_does_once():
    with fit(nn.Linear(WIDTH, WIDTH), strategy="checkpoint"):
        assert all(hasattr(torch.Tensor, name) for name in vars(torch.Tensor))


def test_an_extension_gets_logits_that_would_be_in_tiles(monkeypatch):
    def step(model, x):
        logits = F.log_softmax(model(x).repeat(1, 32), -1)
        kinds.add(type(logits).__name__)
        extension().call(in_cpp, copy := torch.zeros(logits.shape), logits, 1.0)
        return (logits * copy).mean()

    monkeypatch.setattr(rule, "SMALLEST", 2**16)
    kinds = set()
    assert torch.equal(train_with(step), train_with(step, budget="90%"))
    assert "Deferred" in kinds


@pytest.mark.parametrize("way", ["triton", "extension"])
def test_sizing_an_optimizer_hands_its_kernel_no_null_address(way):
    weights = [nn.Parameter(torch.ones(WIDTH))]
    assert update_bytes(Sgd(weights, WAYS[way]), may_try_any=True) == elementwise_bytes(weights)


IN_CPP = """
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/custom_class.h>
#include <torch/library.h>
using namespace torch::autograd;

static at::Tensor times(const at::Tensor& x, const at::Tensor& y) {
  auto out = at::zeros_like(x);
  const float *a = x.const_data_ptr<float>(), *b = y.const_data_ptr<float>();
  float* c = out.data_ptr<float>();
  at::cat({x, x, x, x});
  for (int64_t i = 0; i < x.numel(); i++) c[i] += a[i] * b[i];
  return out;
}
struct Square : Function<Square> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x) { ctx->save_for_backward({x}); return times(x, x); }
  static variable_list backward(AutogradContext* ctx, variable_list g) {
    return {times(ctx->get_saved_variables()[0], g[0].contiguous()).mul(2)};
  }
};
static at::Tensor square(at::Tensor x) { return Square::apply(x).mul(0.5); }
struct Average : torch::CustomClassHolder {
  at::Tensor weight, total;
  Average(at::Tensor weight) : weight(weight), total(at::zeros_like(weight)) {}
  at::Tensor update() {
    for (int64_t i = 0; i < total.numel(); i++) total.data_ptr<float>()[i] += weight.data_ptr<float>()[i];
    return total[0].clone();
  }
};
TORCH_LIBRARY(in_cpp, m) {
  m.def("square", square);
  m.class_<Average>("Average").def(torch::init<at::Tensor>()).def("update", &Average::update);
}
PYBIND11_MODULE(in_cpp, m) {
  m.def("square", square);
  pybind11::class_<Average>(m, "Average").def(pybind11::init<at::Tensor>()).def("update", &Average::update);
}
"""


@pytest.mark.long
def test_functions_operators_and_objects_that_are_written_in_cpp(copied):
    def step(model, x):
        if not built:  # It is first loaded inside a block.
            built.append(build_extension("in_cpp", IN_CPP, "g++", "-std=c++20", f"-I{LIBRARIES.parent / 'include'}"))
        averages[:] = averages or [built[0].Average(model[0].weight), torch.classes.in_cpp.Average(model[1].weight)]
        for layer, square in zip(model, [built[0].square, torch.ops.in_cpp.square] * 3, strict=True):
            x = x + square(layer(x).tanh() + 0.0)
        return (x * sum(average.update() for average in averages).detach()).mean()

    built, results = [], []
    for how in (STRATEGIES["auto"], STRATEGIES["checkpoint"], STRATEGIES["offload"], {}):
        averages = []
        results.append(train_with(step, **how))
    assert all(torch.equal(result, results[-1]) for result in results)
