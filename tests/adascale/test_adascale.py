"""AdaScale in a user's own loop: the interface, and the loops that could mislead it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

from tightfit.engine import AdaScale, AdaScaleWrapper, ConfigError

WINDOWS = torch.randn(12, 3, 5, generator=torch.Generator().manual_seed(0))


def build(passes=3, **options):
    torch.manual_seed(0)
    model = nn.Linear(5, 2, bias=False)
    inner = SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, AdaScale(inner, num_gradients_to_accumulate=passes, **options)


def backward(model, window, divisor=3):
    for x in window:
        (model(x).tanh().sum() / divisor).backward()


def train(model, optimizer, windows):
    gains = []
    for window in windows:
        backward(model, window)
        gains.append(optimizer.gain())
        optimizer.step()
        optimizer.zero_grad()
    return gains


def test_one_gradient_per_step_is_an_error():
    with pytest.raises(RuntimeError, match="num_gradients_to_accumulate"):
        build(passes=1)


@pytest.mark.parametrize(
    "options", [{"scale": 0.5}, {"scale": torch.nan}, {"smoothing": 1}, {"smoothing": -0.1}, {"world_size": 0}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        build(**options)


def test_ranks_that_do_not_exist_are_named():
    model, _optimizer = build(passes=1, world_size=2)
    with pytest.raises(ConfigError, match="world_size=2"):
        backward(model, WINDOWS[0, :1])


def test_scale_and_smoothing_follow_their_rules():
    assert build(smoothing=0.12345)[1].smoothing == 0.12345
    _, optimizer = build(scale=8)
    assert (optimizer.scale, optimizer.smoothing) == (8, 0.997)
    optimizer.set_num_gradients_to_accumulate(10, update_smoothing=False)
    assert optimizer.smoothing == 0.997
    optimizer.set_num_gradients_to_accumulate(2000)
    assert (optimizer.scale, optimizer.smoothing) == (8, 0)
    for change in (optimizer.set_scale, optimizer.set_num_gradients_to_accumulate):
        with pytest.raises(ConfigError):
            change(0)


@pytest.mark.parametrize(
    ("member", "arguments"),
    [
        ("step", ()),
        ("zero_grad", ()),
        ("set_scale", (2,)),
        ("set_num_gradients_to_accumulate", (2,)),
        ("scale_grad_by_num_grads_to_accum", ()),
        ("add_param_group", ({"params": []},)),
        ("state_dict", ()),
        ("load_state_dict", ({},)),
    ],
)
def test_summed_losses_are_one_pass_and_leave_the_window_open(member, arguments):
    model, optimizer = build(is_scaled_loss=False)
    sum(model(x).sum() for x in WINDOWS[0]).backward()
    assert optimizer.gain() == 1
    with pytest.raises(RuntimeError, match=rf"{member}\(\) was called after 1 of 3"):
        getattr(optimizer, member)(*arguments)


def test_gradients_are_left_alone():
    model = nn.Linear(2, 2, bias=False)
    optimizer = AdaScale(SGD(model.parameters(), lr=0.1), num_gradients_to_accumulate=2)
    for count in (1, 2):
        model(torch.tensor([0.0, 1.0])).sum().backward()
        assert model.weight.grad.tolist() == [[0, count]] * 2
    optimizer.step()
    assert model.weight.grad.tolist() == [[0, 2]] * 2
    optimizer.zero_grad(set_to_none=False)
    assert model.weight.grad.tolist() == [[0, 0]] * 2
    optimizer.zero_grad()
    assert model.weight.grad is None


def test_gradients_that_are_already_a_mean_are_not_divided_again():
    with pytest.raises(RuntimeError, match="is_scaled_loss=False"):
        build()[1].scale_grad_by_num_grads_to_accum()


def test_each_trainable_parameter_has_one_hook_until_unhooked():
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    optimizer = AdaScale(SGD(layers[0].parameters(), lr=0.1), num_gradients_to_accumulate=2)

    def hooks():
        return sum(len(p._backward_hooks or ()) for p in layers.parameters())

    counts = [hooks()]
    for layer in layers[1:]:
        optimizer.add_param_group({"params": layer.parameters()})
        counts.append(hooks())
    assert counts == [2, 4, 6] and len(optimizer._hook_handles) == 6
    optimizer.unhook()
    optimizer.unhook()
    optimizer.step()
    assert hooks() == 0


@pytest.mark.parametrize("unhook", [True, False])
def test_nothing_keeps_the_parameters_alive(unhook):
    model, optimizer = build()
    train(model, optimizer, WINDOWS[:1])
    weight = weakref.ref(model.weight)
    if unhook:
        optimizer.unhook()
    del model, optimizer
    gc.collect()
    assert weight() is None


def test_a_discarded_optimizer_takes_its_hooks_along():
    model, optimizer = build()
    del optimizer
    assert not model.weight._backward_hooks


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_scheduler_sets_the_rate_that_the_gain_multiplies(reloaded):
    model, optimizer = build()
    scheduler = LambdaLR(optimizer, lambda epoch: 10**-epoch)
    if reloaded:
        optimizer.load_state_dict(optimizer.state_dict())
    used = []
    optimizer.register_step_pre_hook(lambda inner, *_: used.append(inner.param_groups[0]["lr"]))
    for epoch in range(3):
        for window in WINDOWS[:10]:
            (gain,) = train(model, optimizer, [window])
            assert 1 < gain <= 3
            assert used[-1] == pytest.approx(gain * 0.1 / 10**epoch)
            assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 10**epoch)
        scheduler.step()
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 / 10**epoch)


@pytest.mark.parametrize("debias", [True, False])
def test_a_resumed_run_repeats_the_original(tmp_path, debias):
    model, optimizer = build(scale=5, smoothing=0.9, debias_ewma=debias)
    gains = train(model, optimizer, WINDOWS[:6])
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "saved.pt")
    gains += train(model, optimizer, WINDOWS[6:])
    fresh_model, fresh = build(passes=2)
    for target, state in zip((fresh_model, fresh), torch.load(tmp_path / "saved.pt"), strict=True):
        target.load_state_dict(state)
    assert train(fresh_model, fresh, WINDOWS[6:]) == gains[6:]
    assert torch.equal(fresh_model.weight, model.weight)
    assert fresh.invariant_steps == optimizer.invariant_steps == pytest.approx(sum(gains))


def test_copying_points_to_state_dict():
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(build()[1])


def test_a_closure_is_stepped_with_its_own_gain():
    (model, optimizer), (plain_model, plain) = build(), build()
    train(plain_model, plain, WINDOWS[:1])

    def closure():
        optimizer.zero_grad()
        backward(model, WINDOWS[0])
        return "loss"

    assert optimizer.step(closure) == "loss"
    assert torch.equal(model.weight, plain_model.weight)


@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize("scaled", [True, False])
def test_the_wrapper_honours_both_options(debias, scaled):
    options = {"smoothing": 0.5, "debias_ewma": debias, "is_scaled_loss": scaled}
    model, optimizer = build(**options)
    other = copy.deepcopy(model)
    wrapper = AdaScaleWrapper(other.parameters(), num_gradients_to_accumulate=3, lr=0.1, momentum=0.9, **options)
    assert train(other, wrapper, WINDOWS) == train(model, optimizer, WINDOWS)
    assert wrapper.state_dict()["adascale"] == optimizer.state_dict()["adascale"]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
def test_a_window_that_is_not_finite_is_dropped(bad, cleared_by):
    model, optimizer = build()
    gains = train(model, optimizer, WINDOWS[:2])
    backward(model, WINDOWS[0] * bad)
    assert (optimizer.gain(), optimizer.dropped_windows) == (gains[-1], 1)
    (model if cleared_by == "model" else optimizer).zero_grad()
    assert gains + train(model, optimizer, WINDOWS[2:]) == train(*build(), WINDOWS)


def test_a_frozen_group_is_skipped_until_it_is_unfrozen():
    model, optimizer = build()
    front = nn.Linear(5, 5).requires_grad_(False)
    optimizer.add_param_group({"params": front.parameters()})
    assert train(model, optimizer, WINDOWS[:2]) == train(*build(), WINDOWS[:2])
    front.requires_grad_(True)
    train(nn.Sequential(front, model), optimizer, WINDOWS[:2])
    assert optimizer.gain(1) > 1


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_group_with_no_gradient_keeps_its_averages(set_to_none):
    model, optimizer = build()
    front = nn.Linear(5, 5)
    optimizer.add_param_group({"params": front.parameters()})
    backward(nn.Sequential(front, model), WINDOWS[0])
    before = optimizer.gain(0), optimizer.gain(1)
    optimizer.zero_grad(set_to_none)
    backward(model, WINDOWS[1])
    assert optimizer.gain(0) != before[0] and optimizer.gain(1) == before[1] > 1


@pytest.mark.parametrize("scaled", [True, False])
def test_a_short_window_counts_its_true_passes(scaled):
    (model, short), (other, full) = build(is_scaled_loss=scaled), build(passes=2, scale=3, is_scaled_loss=scaled)
    backward(model, WINDOWS[0, :2], divisor=3 if scaled else 1)
    backward(other, WINDOWS[0, :2], divisor=2 if scaled else 1)
    for optimizer in (short, full):
        optimizer.close_window()
        if not scaled:
            optimizer.scale_grad_by_num_grads_to_accum()
        optimizer.step()
    assert short.gain() == pytest.approx(full.gain()) and short.gain() > 1
    torch.testing.assert_close(model.weight, other.weight)


@pytest.mark.parametrize("announced", [True, False])
def test_a_window_of_one_gradient_keeps_the_averages(announced):
    model, optimizer = build()
    gains = train(model, optimizer, WINDOWS[:2])
    if announced:
        optimizer.set_num_gradients_to_accumulate(1)
    backward(model, WINDOWS[2, :1])
    optimizer.close_window()
    optimizer.step()
    assert (optimizer.gain(), optimizer.dropped_windows) == (gains[-1], 0)


def test_a_pass_too_many_is_an_error():
    model, _optimizer = build()
    backward(model, WINDOWS[0])
    with pytest.raises(RuntimeError, match="expects 3 backward"):
        backward(model, WINDOWS[1])


def test_a_backward_that_failed_is_forgotten():
    model, optimizer = build()
    x = WINDOWS[0, 0].clone().requires_grad_() * 1
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    optimizer.zero_grad()
    assert train(model, optimizer, WINDOWS) == train(*build(), WINDOWS)


def test_autograd_grad_is_not_a_pass():
    model, optimizer = build()
    torch.autograd.grad(model(WINDOWS[0]).sum(), model.weight)
    assert train(model, optimizer, WINDOWS) == train(*build(), WINDOWS)


@pytest.mark.parametrize(("told", "unscales"), [(False, False), (True, False), (True, True)])
def test_a_changing_loss_scale_and_an_overflow_change_nothing(told, unscales):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    model, optimizer = build(grad_scaler=scaler if told else None)
    for window in [*WINDOWS[:5], WINDOWS[0] * torch.inf, *WINDOWS[5:]]:
        for x in window:
            scaler.scale(model(x).tanh().sum() / 3).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    plain_model, plain = build()
    train(plain_model, plain, WINDOWS)
    assert (optimizer.gain(), optimizer.invariant_steps) == pytest.approx((plain.gain(), plain.invariant_steps))
    assert optimizer.dropped_windows == 1 and scaler.get_scale() > 1024
    torch.testing.assert_close(model.weight, plain_model.weight)


def test_a_hidden_loss_scale_is_reported():
    scaler, (model, optimizer) = torch.amp.GradScaler("cpu"), build()
    for x in WINDOWS[0]:
        scaler.scale(model(x).sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.warns(UserWarning, match="grad_scaler="):
        scaler.step(optimizer)


def test_half_precision_gradients_do_not_overflow():
    model = nn.Linear(2, 2, bias=False).half()
    optimizer = AdaScale(SGD(model.parameters(), lr=0.1), num_gradients_to_accumulate=2)
    for x in torch.eye(2).half() * 1000:
        model(x).sum().backward()
    assert optimizer.gain() == pytest.approx(2)


def test_sparse_gradients_give_the_dense_gain():
    gains = []
    for sparse in (True, False):
        torch.manual_seed(0)
        model = nn.Embedding(6, 4, sparse=sparse)
        optimizer = AdaScale(SGD(model.parameters(), lr=0.1), num_gradients_to_accumulate=3)
        gains.append(train(model, optimizer, torch.randint(6, (4, 3, 5))))
    assert gains[0] == pytest.approx(gains[1]) and gains[0][-1] > 1


LAYOUTS = {
    "all inside": lambda run, a, b, x: run(b, run(a, x)),
    "last inside": lambda run, a, b, x: run(b, a(x)),
    "first inside": lambda run, a, b, x: b(run(a, x)),
    "nested": lambda run, a, b, x: run(lambda y: run(b, run(a, y)), x),
    "shared by segments": lambda run, a, b, x: run(a, run(b, run(a, x))),
    "shared with the outside": lambda run, a, b, x: a(run(b, run(a, x))),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpointing_does_not_change_the_gain(layout, reentrant):
    def gains(run):
        torch.manual_seed(0)
        a, b = nn.Linear(5, 5), nn.Linear(5, 5)
        optimizer = AdaScale(SGD([*a.parameters(), *b.parameters()], lr=0.1), num_gradients_to_accumulate=3)
        return train(lambda x: LAYOUTS[layout](run, a, b, x.clone().requires_grad_()), optimizer, WINDOWS[:3])

    assert gains(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)) == pytest.approx(gains(lambda f, x: f(x)))
