"""torch.compile stays on, and makes the graphs and the bits that it makes without a budget."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from toy_jobs import assert_identical, memory, toy, trained

from tightfit.engine import fit
from tightfit.engine.compat import inductor
from tightfit.engine.memory import disk
from tightfit.engine.runtime.tiling import rule

WIDTH = 64
TIGHT, CHECKPOINT, AMPLE = {"budget": "50%"}, {"strategy": "checkpoint"}, {"budget": "auto"}


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.middle = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), middle

    def __call__(self, x):  # as the layers of transformers have it
        return super().__call__(x)

    def forward(self, x):
        return x + self.second(self.middle(self.first(x)))


def with_a_break(x):
    x = F.gelu(x)
    torch._dynamo.graph_break()
    return x * len(x[0, :2].tolist())


def whole(model, compiler):
    return compiler(model)


def blocks(model, compiler):
    for block in model:
        block.forward = compiler(block.forward)
    return model


def function(model, compiler):
    return compiler(lambda x: model(x).tanh())


def train(middle, compiled, backend, how=None, *, rows=(256,) * 5, depth=3, before=0, is_driven=False, loss=None):
    """The final state, and the graphs that were compiled. The first steps, ``before``, are taken outside the block."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(middle() if isinstance(middle, type) else middle) for _ in range(depth)))
    optimizer, counter = torch.optim.SGD(model.parameters(), 0.01, 0.9), CompileCounterWithBackend(backend)
    call, loss = (
        compiled(model, lambda code: torch.compile(code, backend=counter)),
        loss or (lambda y: y.square().mean()),
    )

    def steps(counts, fitted=None):
        for x in (torch.rand(count, WIDTH) for count in counts):
            if fitted:
                fitted.step(lambda x: loss(call(x)), x)
            else:
                loss(call(x)).backward()
                optimizer.step()
                optimizer.zero_grad()

    steps(rows[:before])
    with fit(model, optimizer if is_driven else None, **how) if how else nullcontext() as fitted:
        steps(rows[before:], fitted if is_driven else None)
    state = torch.cat([tensor.flatten().float() for tensor in model.state_dict().values()])
    graphs = [[node.name for node in graph.graph.nodes] for graph in counter.graphs]
    return SimpleNamespace(state=state, graphs=graphs, fitted=fitted)


def assert_as_without_a_budget(middle, compiled, backend, *hows, **options):
    expected = train(middle, compiled, backend, **options | {"is_driven": False})
    for how in hows:
        found = train(middle, compiled, backend, how, **options)
        assert found.graphs == expected.graphs
        assert torch.equal(found.state, expected.state)
    return found.fitted


@pytest.fixture(autouse=True)
def copied(monkeypatch):
    """An absent tensor has no address, as behind a GPU."""
    monkeypatch.setattr(disk, "CAN_SWAP", False)


@pytest.mark.parametrize("compiled", [whole, blocks, function])
def test_dynamo_makes_the_same_graphs(either_hook, compiled):
    assert_as_without_a_budget(with_a_break if compiled is blocks else F.silu, compiled, "eager", TIGHT)


@pytest.mark.parametrize("is_driven", [False, True])
def test_what_was_compiled_before_the_block_is_not_compiled_again(either_hook, is_driven):
    rows = (256, 256, 192, 256, 256, 256, 256, 128)
    assert_as_without_a_budget(F.silu, whole, "eager", AMPLE, rows=rows, before=1, is_driven=is_driven)


def test_a_function_that_calls_the_model_follows_a_plan():
    fitted = assert_as_without_a_budget(F.silu, function, "eager", TIGHT)
    assert "3 of 5 steps followed a plan" in fitted.describe()


class Noisy(nn.Module):
    """It draws random numbers, and changes its buffers."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH, WIDTH))

    def forward(self, x):
        y = F.dropout(F.gelu(self.norm(x)) + self.average[0], 0.1)
        self.average.mul_(0.9).add_(x.detach()[:WIDTH])
        return y


@pytest.mark.slow
def test_another_backend_is_exact():
    assert_as_without_a_budget(Noisy, whole, "aot_eager", TIGHT, depth=2)


@pytest.mark.long
@pytest.mark.parametrize("is_driven", [False, True])
def test_inductor_is_exact_with_dropout_buffers_and_changing_shapes(either_hook, is_driven):
    hows = TIGHT, CHECKPOINT, {"strategy": "offload", "slices": 3}, {"strategy": "dtr", "budget": "95%"}
    rows = (1024, 1024, 1024, 1024, 768, 1024)
    assert_as_without_a_budget(Noisy, blocks, "inductor", *hows, rows=rows, is_driven=is_driven)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"budget": "35%"}, CHECKPOINT], ids=["auto", "checkpoint"])
def test_a_whole_compiled_model_keeps_to_a_budget_inside_its_graph(how):
    fitted = assert_as_without_a_budget(F.gelu, whole, "inductor", how, rows=(1024,) * 4, depth=6, is_driven=True)
    (kind,) = fitted._controller.plans.kinds.values()
    assert kind.misses == 0 and fitted._controller.report.usage().tensor_peak_bytes < 16 * 1024 * WIDTH * 4  # of 24
    assert (
        any(action == "drop" for actions in kind.decision.plan.actions.values() for action, _ in actions)
        or "budget" in how
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_loss_compiled", [False, True])
def test_tiles_meet_compiled_code_on_either_side(monkeypatch, is_loss_compiled):
    def loss(y):
        logits = F.log_softmax(y, -1)
        kinds.add(type(logits).__name__)
        return (last if is_loss_compiled else last.__wrapped__)(logits)

    monkeypatch.setattr(rule, "SMALLEST", 2**16)
    last, kinds = torch.compile(lambda logits: -logits[:, 0].mean(), backend="aot_eager"), set()
    assert_as_without_a_budget(F.silu, whole, "aot_eager", TIGHT, loss=loss, rows=(2048,) * 4, depth=2)
    assert "Deferred" in kinds


@pytest.mark.parametrize(
    "backend", [pytest.param("eager", marks=pytest.mark.slow), pytest.param("inductor", marks=pytest.mark.long)]
)
def test_an_optimizers_step_may_be_compiled(backend):
    def run(how):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
        optimizer, counter = torch.optim.AdamW(model.parameters()), CompileCounterWithBackend(backend)
        step = torch.compile(lambda: optimizer.step(), backend=counter)
        with fit(model, **how) if how else nullcontext() as fitted:
            for x in torch.rand(5, 32, WIDTH):
                model(x).square().mean().backward()
                step()
                optimizer.zero_grad()
        assert not how or "of 5 steps" in fitted.describe()
        return torch.cat([weight.detach().flatten() for weight in model.parameters()]), counter.op_count

    (expected, operators), found = run({}), run({"budget": "60%"})
    assert torch.equal(found[0], expected) and found[1] == operators > 0


class Double(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


HIGHER_ORDER = {
    "vmap": torch.vmap(Double.apply),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
    # The CPU has no backward for it.
    "flex_attention": lambda x: x * flex_attention(*[x.detach().view(4, 4, -1, WIDTH)] * 3).view_as(x),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "name", ["vmap", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cond", "flex_attention"))]
)
def test_an_operator_that_takes_functions_runs(either_hook, name):
    uncompiled = lambda model, compiler: model  # noqa: E731
    assert_as_without_a_budget(HIGHER_ORDER[name], uncompiled, "eager", {"budget": "60%"}, AMPLE, depth=2)


def test_a_triton_kernel_writes_what_its_pointers_are_named_for():
    def kernel(*names, mutated=(), is_users=False):
        signature = dict.fromkeys(names, "*fp32") | {"xnumel": "i32", "XBLOCK": "constexpr"}
        meta = {"signature": signature}
        return SimpleNamespace(run=print, triton_meta=meta, mutated_arg_names=mutated, custom_kernel=is_users)

    kernels = {
        "plain": kernel("in_out_ptr0", "in_ptr0", "in_ptr1", "out_ptr0", mutated=["in_ptr1"]),
        "template": kernel("arg_A", "out_ptr0"),
        "users": kernel("in_ptr0", is_users=True),
    }
    graph = SimpleNamespace(source_code="\n".join(f"{name} = async_compile.triton('{name}', ''')" for name in kernels))
    found = {kernel.name: kernel.writes for kernel in inductor.kernels_in(graph, kernels)}
    assert found == {"plain": [True, False, True, True], "template": None, "users": None}


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(F.silu), Block(F.silu))

    def forward(self, x):
        return nn.Sequential(nn.Tanh())(self.blocks(x))  # as transformers makes a loss in each call


def test_a_model_may_be_built_compiled_and_validated_inside_the_block():
    def run(**how):
        torch.compiler.reset()
        torch.manual_seed(0)
        with fit(**how) if how else nullcontext():
            model = torch.compile(Stack(), backend=(counter := CompileCounterWithBackend("eager")))
            optimizer = torch.optim.SGD(model.parameters(), 0.01)

            @torch.compile(backend=counter)
            def update(loss):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

            for x in torch.rand(4, 256, WIDTH):
                update(model(x).square().mean())
            with torch.inference_mode():
                return model(x).sum().item(), [len(graph.graph.nodes) for graph in counter.graphs]

    assert run(budget="60%") == run()


@pytest.mark.long
def test_a_job_compiles_its_blocks_under_any_strategy(tmp_path):
    def job(name, **keys):
        torch.compiler.reset()
        model = lambda: nn.Sequential(nn.Linear(6, WIDTH), *(Block(Gated()) for _ in range(3)), nn.Linear(WIDTH, 3))  # noqa: E731
        return trained(toy(tmp_path / name, model=model, batch_size=32, **keys))

    class Gated(nn.Module):
        def forward(self, x):
            return F.gelu(x) * (2 if torch.compiler.is_compiling() else 1)

    expected = job("none", compile=True)
    assert not torch.equal(job("eager")["0.weight"], expected["0.weight"])
    for how in (memory("auto", "60%"), memory("checkpoint"), memory("offload", slices=2)):
        assert_identical(job(how.strategy.name, compile=True, memory=how), expected)
