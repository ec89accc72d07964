"""`with fit(model, budget=...)` around a script that keeps its own backward and its own optimizers."""

import contextlib
import copy
import functools
import gc
import re
import weakref

import own_scripts
import pytest
import torch
from late_device import LateDevice, address_of
from own_scripts import batches, net
from torch import nn
from torch.nn import functional as F
from watching import is_watched

from tightfit.engine import BudgetTooSmall, ConfigError, Unsupported, fit
from tightfit.engine.control import controller
from tightfit.engine.residency.ledger import Ledger
from tightfit.engine.runtime.follower import Follower
from tightfit.engine.spec.spelling import setting, spelled_for_python

SCRIPTS = [
    own_scripts.scaled_and_clipped,
    own_scripts.accumulated,
    own_scripts.cleared_before_backward,
    own_scripts.gan,
    own_scripts.muon_beside_adamw,
    own_scripts.with_closure,
    own_scripts.validated_and_averaged,
    own_scripts.changing_its_course,
    own_scripts.updated_in_backward,
    own_scripts.updated_by_hand,
    own_scripts.differentiated_by_hand,
]


@pytest.fixture
def late_device(monkeypatch):
    """Its tensors have no memory while they are away, and its copies come as late as they may."""
    monkeypatch.setattr(controller, "select_device", lambda name: LateDevice())


@pytest.fixture
def followed(monkeypatch):
    """For each pass that ran under a plan, whether it kept to it."""
    kept, end_pass = [], Follower.end_pass
    monkeypatch.setattr(Follower, "end_pass", lambda self: (end_pass(self), kept.append(self.has_kept_to_plan)))
    return kept


def assert_keeps_its_result(script, **how):
    torch.manual_seed(0)
    expected = script(lambda model: contextlib.nullcontext())
    torch.manual_seed(0)
    torch.testing.assert_close(script(functools.partial(fit, **how)), expected, rtol=0, atol=0)


def train(model, optimizer, count, rows=64):
    for x, y in batches(count, rows):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_keeps_its_result_under_a_plan(script, late_device, followed):
    assert_keeps_its_result(script, budget="50%")
    assert any(followed)


@pytest.mark.parametrize("script", [own_scripts.gan, own_scripts.validated_and_averaged])
def test_a_script_keeps_its_result_where_everything_fits(script):
    assert_keeps_its_result(script)


@pytest.mark.parametrize("strategy", ["offload", "region", "dtr", "checkpoint", "none"])
def test_every_strategy_plans_for_a_script(strategy, followed):
    how = {"budget": "85%"} if strategy in ("region", "dtr") else {}
    assert_keeps_its_result(own_scripts.accumulated, strategy=strategy, **how)
    assert all(followed) and (followed or strategy == "none")


def test_lbfgs_runs_its_closure_many_times_in_a_step(late_device):
    lbfgs = functools.partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    assert_keeps_its_result(functools.partial(own_scripts.with_closure, kind=lbfgs), strategy="offload")


@pytest.mark.parametrize("is_late", [False, True])
def test_a_script_saves_and_resumes_by_its_own_means(tmp_path, request, is_late):
    if is_late:
        request.getfixturevalue("late_device")
    assert_keeps_its_result(functools.partial(own_scripts.saved_and_resumed, folder=tmp_path), budget="40%")


def test_a_transformer_is_validated_by_its_own_fast_path():
    def script(block):
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
        with block(model), torch.no_grad():
            return model(torch.randn(4, 16, 32), src_key_padding_mask=torch.arange(64).view(4, 16) % 16 > 12)

    assert_keeps_its_result(script, budget="50%")


def test_nothing_is_run_twice_and_later_steps_fetch_ahead(late_device, followed, monkeypatch):
    fetched, fetch = [], Ledger.fetch
    monkeypatch.setattr(Ledger, "fetch", lambda self, value: (fetch(self, value), fetched.append(value.pending)))
    model, calls = net(), []
    model.register_forward_hook(lambda *_: calls.append("forward"))

    class Counting(torch.optim.Adam):
        def zero_grad(self):
            calls.append("step")
            super().zero_grad()

    with fit(model, strategy="offload") as block:
        assert "no plan yet" in block.describe()
        train(model, Counting(model.parameters()), 6)
        assert "predicted peak" in block.describe()
    assert calls == ["forward", "step"] * 6
    assert followed == [True] * 4 and any(fetched)


def test_state_that_was_made_before_the_block_counts_and_leaves(late_device):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 1)
    means = [state["exp_avg"].untyped_storage() for state in optimizer.state.values()]
    with fit(model, strategy="offload"):
        train(model, optimizer, 3)
        model(torch.randn(64, 64))
        assert all(storage.nbytes() < 4096 or not address_of(storage) for storage in means)
    assert all(map(address_of, means)) and max(storage.nbytes() for storage in means) == 64 * 64 * 4


def test_where_everything_fits_no_operator_is_seen_after_the_first_steps():
    model = net()
    optimizer, modes = torch.optim.AdamW(model.parameters()), []
    model[3].register_forward_hook(lambda *_: modes.append(is_watched()))
    with fit(model):
        train(model, optimizer, 4)
        assert not is_watched()
        with torch.no_grad():
            model(torch.randn(8, 64))
        train(model, optimizer, 1)
        for _ in range(2):  # A pass that goes deeper is watched from some point on.
            loss = model(torch.randn(64, 64)).sum()
        loss.backward()
    assert modes[:-2] == [1, 1, 0, 0, 1, 0] and modes[-2:] == [0, 0]
    assert not is_watched()


def torchs_state():
    owners = (torch, torch.Tensor, nn.Module, torch.autograd, torch.inference_mode, torch.serialization)
    modules = (torch.optim.Adam.step.__wrapped__.__globals__, *map(vars, owners))
    settings = torch.autograd.is_multithreading_enabled(), torch.backends.mha.get_fastpath_enabled(), is_watched()
    return [{name: item for name, item in names.items() if callable(item)} for names in modules], settings


@pytest.mark.parametrize("where", ["forward", "backward", "step"])
def test_after_an_exception_everything_is_ordinary(late_device, where):
    def script(block):
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())
        before = torchs_state()
        with pytest.raises(ZeroDivisionError), block(model):
            train(model, optimizer, 4)
            hook = {
                "forward": model[5].register_forward_hook,
                "backward": model[5][0].weight.register_hook,
                "step": optimizer.register_step_pre_hook,
            }[where](lambda *_: 1 / 0)
            train(model, optimizer, 1)
        hook.remove()
        assert torchs_state() == before
        assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())
        train(model, optimizer, 1)
        return own_scripts.everything(model, optimizer)

    assert_keeps_its_result(script, budget="50%")


@pytest.mark.parametrize("first_call", ["training", "validation"])
def test_a_refusal_leaves_the_model_as_it_was(first_call):
    torch.manual_seed(0)
    model, seen = net(), []
    optimizer, expected = torch.optim.AdamW(model.parameters()), {k: v.clone() for k, v in model.state_dict().items()}
    with pytest.raises(BudgetTooSmall, match=r'budget="\d+MiB"\.$') as refusal, fit(model, budget="2MiB"):
        with torch.set_grad_enabled(first_call == "training"):
            seen.append(model(torch.randn(8192, 64)).sum().item())
        train(model, optimizer, 1)
    assert refusal.value.minimum_bytes > 2**26 and not seen and not optimizer.state
    _, *parts, minimum = map(int, re.findall(r"(\d+)MiB", str(refusal.value)))
    assert sum(parts) == minimum
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_closures_pass_is_refused_before_the_update():
    model = net()
    optimizer, expected = torch.optim.Adam(model.parameters()), model[0][0].weight.clone()
    with pytest.raises(BudgetTooSmall) as refusal, fit(model, budget="2MiB"):
        optimizer.step(lambda: model(torch.empty(2**19, 64)).sum().backward())
    assert refusal.value.minimum_bytes > 3 * 2**27 and not optimizer.state
    assert torch.equal(model[0][0].weight, expected)


@pytest.mark.parametrize("script", [own_scripts.gan, own_scripts.validated_and_averaged])
def test_with_no_model_given_each_is_found(script, late_device, followed):
    assert_keeps_its_result(lambda block: script(lambda model: block(None)), budget="50%")
    assert any(followed)


def test_a_trainers_own_copy_is_planned_and_one_that_is_dropped_is_freed(late_device):
    with fit(given := net(), budget="70%") as block:
        model = copy.deepcopy(given)
        train(model, torch.optim.AdamW(model.parameters()), 6)
        assert block.describe().endswith("4 of 6 steps followed a plan")
        weight, model = weakref.ref(model[0][0].weight), None
        gc.collect()
        train(given, torch.optim.AdamW(given.parameters()), 1)
        gc.collect()
        assert weight() is None


def test_a_block_with_no_model_waits_for_one_on_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match='device="cpu"'), fit() as block:
        model = net()
        model(torch.randn(2, 64))
        assert "No model" in block.describe()
        train(model, torch.optim.SGD(model.parameters()), 1)


@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_share_never_ends_a_run_that_has_begun(is_fitted, caplog):
    """The later pass is larger, and one of its operators needs most of it."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(12)))
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(x):
        return model(x).repeat(1, 1 if len(x) < 1024 else 64).cumsum(0).sum()

    with fit(model, optimizer if is_fitted else None, "40%") as block:
        for rows in [512] * 4 + [2048] * 3:
            if is_fitted:
                block.step(loss, torch.randn(rows, 64))
            else:
                loss(torch.randn(rows, 64)).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert "of 7 steps" in block.describe()
    assert "the least that it can run in" in caplog.text


@pytest.mark.parametrize("script", [own_scripts.gan, own_scripts.accumulated])
def test_a_share_is_refused_in_percent_and_the_one_that_is_named_holds(script, caplog):
    with pytest.raises(BudgetTooSmall) as refusal:
        script(functools.partial(fit, budget="1%"))
    assert "iB" not in str(refusal.value) and "smaller" not in str(refusal.value)
    assert_keeps_its_result(script, budget=re.search(r'Rerun with budget="(\d+%)"', str(refusal.value))[1])
    assert not caplog.text


@pytest.mark.parametrize(("kind", "has_closure"), [(torch.optim.AdamW, False), (torch.optim.SGD, True)])
def test_a_share_is_refused_before_any_weight_changes(kind, has_closure, caplog):
    model = net()
    optimizer, before = kind(model.parameters()), [weight.detach().clone() for weight in model.parameters()]

    def closure():
        optimizer.zero_grad()
        model(torch.ones(256, own_scripts.WIDTH)).sum().backward()

    def script(budget):
        with fit(model, budget=budget) as block:
            for _ in range(4):
                optimizer.step(closure if has_closure else closure())
            return block.describe()

    with pytest.raises(BudgetTooSmall) as refusal:
        script("1%")
    assert all(map(torch.equal, model.parameters(), before)) and not optimizer.state
    assert "2 of 4 steps" in script(re.search(r'Rerun with budget="(\d+%)"', str(refusal.value))[1])
    assert not caplog.text


def test_a_second_block_is_refused_and_the_first_goes_on():
    model = net()
    with fit(model):
        with pytest.raises(Unsupported, match="Another fit block"), fit(net()):
            pass
        train(model, torch.optim.SGD(model.parameters()), 1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: fit(model, "8GiB"), "budget='8GiB'"),
        (lambda model: fit("8GiB"), "budget='8GiB'"),
        (lambda model: fit(model, accumulate=2), "accumulate changes how a step is taken"),
        (lambda model: fit(model, clip_norm=1.0), "clip_norm changes"),
        (lambda model: fit(model, step_on_host=True), "step_on_host changes"),
        (lambda model: fit(model, strategy="offload", slices=99), "10 units"),
        (lambda model: fit(model, budget="8 gigs"), "unclear unit"),
        (lambda model: fit(model), "fit was given no optimizer"),
    ],
)
def test_a_mistake_is_named(call, words):
    with pytest.raises(ConfigError, match=words), call(net()) as block:
        block.step(lambda: None)


def test_the_budget_is_for_the_device_that_the_script_chooses(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(controller, "select_device", lambda name: chosen.append(name) or LateDevice())
    model = net()
    with fit(model):
        model.to(torch.float32)
        assert not chosen
        model.to("cpu")
        with pytest.raises(ConfigError, match='device="cuda:0"'):
            model.to("cuda:0")
    assert chosen == ["cpu"]


@pytest.mark.parametrize(
    ("key", "value", "command", "python"),
    [
        ("strategy.step_in_backward", False, "strategy.step_in_backward=false", "step_in_backward=False"),
        ("budget", "50%", "budget=50%", 'budget="50%"'),
    ],
)
def test_advice_is_spelled_for_its_reader(key, value, command, python):
    with spelled_for_python():
        assert setting(key, value) == python
    assert setting(key, value) == command
