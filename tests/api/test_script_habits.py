"""What scripts do around their training steps, inside a `fit` block."""

import contextlib
import copy
import ctypes
import dataclasses
import functools
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from late_device import LateDevice, address_of
from own_scripts import WIDTH, batches, net
from torch import nn
from torch.nn import functional as F
from watching import is_watched

from tightfit.engine import Unsupported, fit
from tightfit.engine.compat.memory import CAN_SWAP
from tightfit.engine.compat.tensors import storage_of
from tightfit.engine.control import controller
from tightfit.engine.runtime.operators import describe
from tightfit.engine.runtime.workspace import workspace_bound

needs_swap = pytest.mark.skipif(not CAN_SWAP, reason="this PyTorch cannot repoint a storage")


@pytest.fixture
def late_device(monkeypatch):
    """Its tensors have no memory while they are away."""
    monkeypatch.setattr(controller, "select_device", lambda name: LateDevice())


def small():
    model = net(depth=4)
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer, count):
    for x, y in batches(count):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_keeps_its_result(script, **how):
    torch.manual_seed(0)
    expected = script(lambda model: contextlib.nullcontext())
    torch.manual_seed(0)
    torch.testing.assert_close(script(functools.partial(fit, **how)), expected, rtol=0, atol=0)


def matrices(tensors):
    return [tensor for tensor in tensors if tensor.shape == (WIDTH, WIDTH)]


def count_away(tensors):
    return sum(not address_of(storage_of(tensor)) for tensor in matrices(tensors))


def test_copies_of_the_best_weights_count_and_leave_first(late_device):
    model, optimizer = small()
    with fit(model, budget="60%"):
        train(model, optimizer, 1)
        expected = [weight.tolist() for weight in matrices(model.parameters())]
        kept = [copy.deepcopy(model.state_dict()) for _ in range(6)]
        train(model, optimizer, 4)
        assert count_away(tensor for state in kept for tensor in state.values()) >= 22
    assert [weight.tolist() for weight in matrices(kept[-1].values())] == expected


@needs_swap
def test_weights_that_were_logged_through_numpy_can_leave_again(late_device):
    model, optimizer = small()
    with fit(model, strategy="offload"):
        train(model, optimizer, 3)
        *logged, held = (weight.detach().numpy()[1:] for weight in matrices(model.parameters()))
        del logged
        train(model, optimizer, 1)
        assert count_away(model.parameters()) >= 2
        assert held.tolist() == matrices(model.parameters())[-1][1:].tolist()


def test_an_array_follows_its_weight_through_a_new_plan():
    model, optimizer = small()
    with fit(model, strategy="offload"):
        train(model, optimizer, 3)
        arrays = [weight.detach().numpy() for weight in model.parameters()]
        train(model, torch.optim.RMSprop(model.parameters()), 3)
    assert [array.tolist() for array in arrays] == [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("view", ["array", "mapped state_dict"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_view_from_before_the_block_follows_its_weight(tmp_path, view, is_fitted):
    model, _ = small()
    if view == "array":
        views = [weight.detach().numpy() for weight in model.parameters()]
    else:
        torch.save(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
        views = [weight.detach() for weight in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fit(model, optimizer if is_fitted else None) as fitted:
        fitted.step(lambda: model(torch.randn(8, WIDTH)).square().sum()) if is_fitted else train(model, optimizer, 1)
    assert [view.tolist() for view in views] == [weight.tolist() for weight in model.parameters()]
    assert view == "array" or not CAN_SWAP or all(storage_of(view).resizable() for view in views)


def per_sample_gradients(model, x):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, row[None]).sum()

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)


def printed_slope(model, x):
    return torch.func.grad(lambda x: (y := model(x)).sum() * len(repr(y[0, 0].tolist())))(x).detach()


def traced(model, x):
    return torch.jit.trace(model, x)(x + 1).detach()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("use", "budget"), [(per_sample_gradients, "auto"), (printed_slope, "50%"), (traced, "auto")])
def test_a_model_can_be_transformed_between_steps(late_device, use, budget):
    def script(block):
        model, optimizer = small()
        with block(model):
            train(model, optimizer, 4)
            result = use(model.eval(), torch.randn(2, WIDTH))
            train(model.train(), optimizer, 1)
        return result, model.state_dict()

    assert_keeps_its_result(script, budget=budget)


def test_weights_that_are_assigned_inside_the_block_get_a_plan():
    model, _ = small()
    with fit(model, budget="50%") as block:
        model.load_state_dict(small()[0].state_dict(), assign=True)
        train(model, torch.optim.Adam(model.parameters()), 3)
        assert "predicted peak" in block.describe()


@dataclasses.dataclass
class Tree:
    features: torch.Tensor
    parent: object = None


class Graph:
    def __init__(self, features):
        self.features = self.parent = features


@pytest.mark.parametrize("kind", [Tree, Graph])
def test_a_larger_batch_is_noticed_in_any_container(kind):
    class Reader(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch.features)

    model, modes = Reader(nn.Linear(4, 4), nn.Linear(4, 4)), []
    model[1].register_forward_hook(lambda *_: modes.append(is_watched()))
    with fit(model):
        for rows in (1, 1, 1, 2**14):
            batch = kind(torch.ones(rows, 4))
            batch.parent = batch
            model.zero_grad()
            model(batch).sum().backward()
    assert modes[-2:] == [0, 1]


@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_models_own_to_is_not_called_for_nothing(is_fitted):
    model, optimizer = small()
    model.to = lambda device: 1 / 0
    with fit(model, optimizer if is_fitted else None) as fitted:
        assert fitted.model is model


def test_a_wrapper_around_an_optimizer_needs_no_state():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.step, self.zero_grad = inner.param_groups, inner.step, inner.zero_grad

    model, optimizer = small()
    wrapper = Wrapper(optimizer)
    with fit(model):
        train(model, wrapper, 1)


def test_another_thread_may_only_read_what_is_on_the_device():
    model, optimizer = small()
    x = torch.randn(8, WIDTH)
    with ThreadPoolExecutor(1) as thread, fit(model, strategy="offload"):
        thread.submit(torch.no_grad()(model.forward), x).result()
        for use in (functools.partial(model, x), optimizer.step):
            with pytest.raises(Unsupported, match="Open the block on the thread"):
                thread.submit(use).result()
        train(model, optimizer, 3)
        with pytest.raises(Unsupported, match="another thread"):
            thread.submit(model.eval(), x).result()


def test_export_is_refused_by_name():
    model, _ = small()
    with fit(model), pytest.raises(Unsupported, match="Export it after the block"):
        torch.export.export(model, (torch.randn(8, WIDTH),))


def test_what_the_script_sets_or_imports_inside_the_block_stays_its_own(monkeypatch, request):
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    monkeypatch.setitem(sys.modules, "imported_late", library := types.ModuleType("imported_late"))
    model, optimizer = small()
    with fit(model):
        library.save_file = safetensors.torch.save_file
        torch.backends.mha.set_fastpath_enabled(False)
        train(model, optimizer, 3)
        assert not torch.backends.mha.get_fastpath_enabled()
    assert library.save_file is safetensors.torch.save_file


def test_a_block_can_be_entered_again_and_one_that_never_is_says_so(caplog):
    model, optimizer = small()
    block = fit(model)
    for _ in range(2):
        with block:
            train(model, optimizer, 1)
    del block
    assert "no budget holds" not in caplog.text
    fit(model, budget="1GiB")
    assert "no budget holds" in caplog.text


def test_a_forked_childs_writes_stay_in_the_child():
    def overwrite_in_a_child():
        if not (child := os.fork()):
            for weight in model.parameters():
                ctypes.memset(storage_of(weight).data_ptr(), 0, weight.nbytes)
            os._exit(0)
        os.waitpid(child, 0)

    model = net()
    before = [weight.clone() for weight in model.parameters()]
    with fit(model, budget="30%"):
        for x, y in batches(4):
            F.cross_entropy(model(x), y).backward()
            model.zero_grad()
        overwrite_in_a_child()
    overwrite_in_a_child()
    assert all(map(torch.equal, model.parameters(), before))


def test_a_loss_function_may_copy_the_model():
    def loss(model):
        return F.cross_entropy(model(x) + copy.deepcopy(model)(x).detach(), y)

    model, (x, y) = net(), next(iter(batches(1)))
    plain = copy.deepcopy(model)
    torch.manual_seed(0)
    with fit(model, torch.optim.SGD(model.parameters(), 0.1)) as fitted:
        for _ in range(5):
            fitted.step(lambda: loss(model))
    torch.manual_seed(0)
    for _ in range(5):
        plain.zero_grad()
        loss(plain).backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_matrix_counts_at_what_it_takes(late_device, layout):
    """As a dense one it would take 37 GiB. It is made in the first pass, and kept."""

    def script(block):
        model, x, cache = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(100_000, 2), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with block(model):
            for _ in range(4):
                hidden = model(x)
                if not cache:
                    edges = torch.stack([torch.arange(len(x)), torch.randperm(len(x))])
                    matrix = torch.sparse_coo_tensor(edges, torch.rand(len(x)), check_invariants=True)
                    cache.append(matrix.to_sparse(layout=layout) * 2)
                torch.sparse.mm(cache[0], hidden).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_keeps_its_result(script, budget="95%")


def test_an_expanded_index_needs_no_room():
    messages, index = torch.empty(10**6, 64, device="meta"), torch.empty(10**6, 1, dtype=torch.int64, device="meta")
    scatter = describe(torch.ops.aten.scatter_add_.default)
    assert workspace_bound(scatter, (messages[:1000], 0, index.expand(-1, 64), messages), 0) < messages.nbytes / 4


def test_a_tensor_that_is_shared_with_other_processes_stays_shared(late_device):
    with fit(budget="50%"):
        data = torch.ones(WIDTH, WIDTH)
        model, optimizer = small()
        train(model, optimizer, 3)
        data.share_memory_()
        train(model, optimizer, 3)
        assert data.is_shared() and data.all()


def test_a_block_that_a_notebook_enters_by_hand_stays_open():
    with contextlib.ExitStack() as block:
        fitted = block.enter_context(fit(budget="60%"))
        model, optimizer = small()
        with pytest.raises(RuntimeError):  # A cell fails.
            model(torch.randn(2, 3))
        train(model, optimizer, 4)
        assert fitted.describe().endswith("2 of 4 steps followed a plan")


@pytest.mark.parametrize("foreach", [False, True])
def test_the_first_step_of_sgd_keeps_to_a_share(foreach):
    """Whole, its weight decay would hold a weight three times."""

    def script(block):
        model = nn.Sequential(nn.Linear(1536, 1536), nn.Linear(1536, 1536))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.05, nesterov=True, foreach=foreach)
        with block(model) as fitted:
            for _ in range(3):
                model(torch.randn(2, 1536)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            assert not fitted or fitted._tally.result().tensor_peak_bytes < 2.5 * model[0].weight.nbytes
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_keeps_its_result(script, budget="40%")
