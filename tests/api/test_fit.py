"""`fit`, inside a user's own loop."""

import contextlib
import re
from collections import UserDict
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import tightfit.engine
from tightfit.engine import AdaScale, BudgetTooSmall, ConfigError, Unsupported, fit
from tightfit.engine.memory.process import resident_bytes


def build():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.1)) for _ in range(6)]
    return nn.Sequential(*blocks, nn.Linear(64, 4))


def loader(workers=0):
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(torch.randn(2048, 64, generator=generator), torch.arange(2048) % 4)
    return DataLoader(data, 512, num_workers=workers)


def plain_loop(accumulate=1, clip_norm=None):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for number, (x, y) in enumerate(loader(), 1):
        (F.cross_entropy(model(x), y) / accumulate).backward()
        if number % accumulate == 0:
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm, foreach=False)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model, optimizer


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("strategy", "how"),
    [("auto", {}), ("dtr", {"accumulate": 2}), ("offload", {"clip_norm": 0.1}), ("checkpoint", {})],
)
def test_a_loop_reaches_the_same_weights_and_state(strategy, how):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with fit(model, optimizer, "80%", strategy, **how) as fitted:
        for number, (x, y) in enumerate(loader(workers=int(strategy == "auto")), 1):
            fitted.step(lambda x, y: F.cross_entropy(model(x), y), x, y)
            if number % how.get("accumulate", 1) == 0:
                scheduler.step()
        assert "minimum budget" in fitted.describe()
    expected, expected_optimizer = plain_loop(**how)
    assert_same(model, expected)
    for weight, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(optimizer.state[weight], expected_optimizer.state[theirs], rtol=0, atol=0)


def test_a_model_is_built_validated_and_saved_inside_the_block(tmp_path):
    x, y = next(iter(loader()))
    with fit(build, torch.optim.AdamW, "50%") as fitted:
        model = fitted.model
        fitted.step(lambda: F.cross_entropy(model(x), y))
        with torch.no_grad():
            inside = model.eval()(x)
        torch.save(model.state_dict(), tmp_path / "weights.pt")
    loaded = build().eval()
    loaded.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert torch.equal(loaded(x), inside)
    assert not torch.equal(loaded[0][0].weight, build()[0][0].weight)


@pytest.mark.parametrize("strategy", ["dtr", "offload"])
def test_an_exception_leaves_the_model_usable(strategy):
    model, (x, y), kept = build().eval(), next(iter(loader())), []

    def loss(fails):
        hidden = model[0](x)
        kept.append(hidden)
        out = F.cross_entropy(model[1:](hidden), y)
        return 1 / 0 if fails else out

    expected = build().eval()
    with fit(model, torch.optim.SGD(model.parameters(), 0.0), "75%", strategy) as fitted:
        first = fitted.step(loss, False)
        with pytest.raises(ZeroDivisionError):
            fitted.step(loss, True)
        assert torch.equal(kept[-1], expected[0](x))
        kept.clear()
        assert fitted.step(loss, False) == first


def test_a_refusal_changes_nothing_and_names_a_minimum():
    model, (x, y) = build(), next(iter(loader()))
    with pytest.raises(BudgetTooSmall) as refusal, fit(model, torch.optim.AdamW(model.parameters()), "1MiB") as fitted:
        fitted.step(lambda: F.cross_entropy(model(x), y))
    assert refusal.value.minimum_bytes > 2**26
    assert_same(model, build())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("keywords", "word"),
    [
        ({"budget": "4000"}, "unit"),
        ({"strategy": "gpipe"}, "launch"),
        ({"strategy": "dtr", "slices": 2}, "no option slices"),
        ({"strategy": "offload", "slices": 99}, "7 units"),
        ({"strategy": "dtr", "heuristic": "best"}, "dtr_eq"),
        ({"accumulate": 0}, "accumulate"),
        ({"budget": 4000}, "unit"),
        ({"budget": str(2**30)}, "unit"),
        ({"clip_norm": "1"}, "clip_norm"),
        ({"step_in_backward": "false"}, "True or False"),
        ({"spill_cache": "false"}, "True or False"),
        ({"microbatches": 2}, "fit has no argument microbatches"),
        ({"strategy": "dtr", "save_log": True}, "fit has no argument save_log"),
    ],
)
def test_a_mistake_is_named(keywords, word):
    with pytest.raises(ConfigError, match=word), fit(build, torch.optim.AdamW, **keywords):
        pass


def sgd_of(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("pair", "word"),
    [
        (lambda model: (sgd_of(model), model), "model first"),
        (lambda model: (torch.optim.AdamW, build), "model first"),
        (lambda model: (model, [sgd_of(model)]), "optimizer is of type list"),
        (lambda model: (None, sgd_of(model)), "model is None"),
        (lambda model: (lambda: None, torch.optim.AdamW), "model returned None"),
        (lambda model: (model, lambda weights: None), "optimizer returned None"),
        (lambda model: (model, sgd_of(build())), "none of the model's"),
        (lambda model: (build, lambda weights: sgd_of(model)), "none of the model's"),
    ],
)
def test_a_wrong_model_or_optimizer_is_named(pair, word):
    with pytest.raises(ConfigError, match=word), fit(*pair(build())):
        pass


def test_a_wrong_loss_is_named_and_the_loop_can_go_on():
    model, x = build(), torch.randn(8, 64)
    with fit(model, sgd_of(model[-1])) as fitted:
        for loss, word in [
            (model(x).sum(), "Pass a function"),
            (lambda: (model(x).sum(), x), "tuple"),
            (lambda: model(x).sum().item(), "float"),
            (lambda: model(x), "one element"),
        ]:
            with pytest.raises(ConfigError, match=word):
                fitted.step(loss)
        fitted.step(lambda: model(x).sum())


def test_a_step_outside_the_block_is_named():
    model = build()
    with fit(model, sgd_of(model)) as ended:
        pass
    for fitted in (fit(model, sgd_of(model)), ended):
        with pytest.raises(ConfigError, match="with fit"):
            fitted.step(lambda: model(torch.ones(8, 64)).sum())


@pytest.mark.parametrize(
    ("leftover", "word"),
    [
        (lambda optimizer: optimizer.zero_grad(), "Remove zero_grad"),
        (lambda optimizer: optimizer.zero_grad(set_to_none=False), "Remove zero_grad"),
        (lambda optimizer: optimizer.step(), "Remove it"),
    ],
)
def test_a_leftover_call_is_refused_while_gradients_add_up(leftover, word):
    model, x = build(), torch.randn(8, 64)
    optimizer = sgd_of(model)
    with fit(model, optimizer, strategy="offload", accumulate=2) as fitted:
        leftover(optimizer)
        fitted.step(lambda: model(x).sum())
        with pytest.raises(ConfigError, match=word):
            leftover(optimizer)
            fitted.step(lambda: model(x).sum())
    assert all(map(torch.equal, model.parameters(), build().parameters()))


def test_an_unfinished_window_stays_in_the_gradients():
    model, expected, x = build().eval(), build().eval(), torch.randn(8, 64)
    optimizer = sgd_of(model)
    with fit(model, optimizer, strategy="offload", accumulate=3) as fitted:
        for _ in range(2):
            fitted.step(lambda: model(x).sum())
            (expected(x).sum() / 3).backward()
            for weight in (*model.parameters(), *expected.parameters()):
                weight.grad.mul_(0.5)
    optimizer.step()
    sgd_of(expected).step()
    assert_same(model, expected)


@pytest.mark.parametrize("container", [UserDict, SimpleNamespace, make_dataclass("Rows", ["x"])])
def test_a_larger_batch_in_any_container_gets_a_new_plan(container):
    model = build()
    plans = []
    with fit(model, sgd_of(model), strategy="offload") as fitted:
        for rows in (8, 8, 32):
            batch = container(x=torch.randn(rows, 64))
            fitted.step(lambda batch: model(batch["x"] if container is UserDict else batch.x).sum(), batch)
            plans.append(fitted._controller.limits.decision)
    assert plans[0] is plans[1] is not plans[2]


def test_lbfgs_is_sent_to_the_other_form():
    with pytest.raises(Unsupported, match=r"LBFGS needs a closure.*fit\(model, budget"), fit(build, torch.optim.LBFGS):
        pass


def test_a_loops_own_fused_step_is_exact_on_weights_that_have_left():
    def train(is_fitted):
        model, (x, y) = build(), next(iter(loader()))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with fit(model, optimizer, strategy="offload") if is_fitted else contextlib.nullcontext() as fitted:
            for number in range(3):
                if fitted and not number:
                    fitted.step(lambda: F.cross_entropy(model(x), y))
                    continue
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_same(train(True), train(False))


def test_a_large_whole_number_is_bytes():
    with fit(build, torch.optim.AdamW, 2**33, host_budget=2**30, spill_cache=False) as fitted:
        options = fitted._controller.options
    assert (options.budget.size, options.host_budget, options.spill_cache) == (2**33, 2**30, False)


def test_dir_shows_the_public_names():
    names = [name for name in dir(tightfit.engine) if not name.startswith("_")]
    assert names == sorted(tightfit.engine.__all__)
    assert all(getattr(tightfit.engine, name).__name__ == name for name in names)


def test_adascale_is_sent_to_the_launcher():
    def optimizer(weights):
        return AdaScale(torch.optim.SGD(weights, 0.1), num_gradients_to_accumulate=2)

    with pytest.raises(Unsupported, match="adascale_sgd"), fit(build, optimizer):
        pass


@pytest.mark.parametrize("number", [0, 1])
def test_the_manuals_examples_run(number, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[number], {})
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0]
    assert "predicted peak" in output


def test_a_layer_that_is_unfrozen_later_is_trained():
    def train(strategy):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 64))
        model[0].requires_grad_(False)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.randn(32, 64)
        with fit(model, optimizer, strategy=strategy) if strategy else contextlib.nullcontext() as fitted:
            for _ in range(3):
                if fitted:
                    fitted.step(lambda x: model(x).square().mean(), x)
                else:
                    model(x).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                model[0].requires_grad_(True)
        return model.state_dict()

    torch.testing.assert_close(train("offload"), train(None), rtol=0, atol=0)


def roomy_budget():
    """For a toy, and not for a tensor of 400 MiB."""
    return f"{resident_bytes() // 2**20 + 220}MiB"


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_budget_still_holds_after_a_refusal_that_is_caught(is_traced):
    model, expected, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.ones(8, 64)
    expected.load_state_dict(model.state_dict())

    def loss(copies, model=model):
        return model(x).repeat(copies, 1).square().mean()

    with fit(model, sgd_of(model), roomy_budget(), "offload", accumulate=2) as fitted:
        fitted.step(loss, 1)  # Its gradient goes with the step that is refused.
        for function in (lambda copies: loss(copies)) if is_traced else loss, loss:
            with pytest.raises(BudgetTooSmall):
                fitted.step(function, 200_000)
        losses = [fitted.step(loss, 2000) for _ in range(2)]
    for got in losses:
        want = loss(2000, expected)
        assert got == want
        (want / 2).backward()
    sgd_of(expected).step()
    assert_same(model, expected)


def test_a_lazy_model_is_refused_before_its_first_update():
    model = nn.Sequential(nn.LazyLinear(256), *(nn.Linear(256, 256) for _ in range(8)))
    before = model[-1].bias.clone()
    with pytest.raises(BudgetTooSmall), fit(model, sgd_of(model), "50%", "none") as fitted:
        fitted.step(lambda x: model(x).square().mean(), torch.ones(64, 256))
    assert torch.equal(model[-1].bias, before)


@pytest.mark.parametrize("holder", [lambda array: [array], lambda array: {"table": array[1:]}])
def test_a_weight_keeps_the_array_that_it_shares(holder):
    model, held = nn.Linear(64, 64), holder(table := numpy.ones((64, 64), "f4"))
    model.weight.data = torch.from_numpy(table)
    del table
    with fit(model, strategy="offload"):
        model(torch.ones(64)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
    assert all((array == 0.5).all() for array in (held.values() if isinstance(held, dict) else held))


def test_a_size_holds_when_a_later_step_is_larger_by_an_argument():
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.ones(8, 64)
    optimizer = sgd_of(model)
    with pytest.raises(BudgetTooSmall), fit(model, budget=f"{resident_bytes() // 2**20 + 500}MiB"):
        for copies in (1, 1, 1, 1, 1, 400_000):
            model(x).repeat(copies, 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert copies == 400_000
