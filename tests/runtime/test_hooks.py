"""Code that a loop attaches to the optimizer's step or to a weight's gradient runs as it does in a plain loop."""

import contextlib
import functools
from types import MethodType

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tightfit.engine import fit
from tightfit.engine.runtime.updates import is_streamable


def after(step, act):
    @functools.wraps(step)
    def wrapper(*args):
        step(*args)
        act()

    return wrapper


def wraps_the_class(optimizer, act):
    patch = pytest.MonkeyPatch()
    patch.setattr(SGD, "step", after(SGD.step, act))
    undo = contextlib.ExitStack()
    undo.callback(patch.undo)
    return undo


def wraps_a_scheduler(optimizer, act):
    StepLR(optimizer, 1)
    optimizer.step = after(optimizer.step, act)


def is_wrapped_by_a_scheduler(optimizer, act):
    optimizer.step = MethodType(after(SGD.step, act), optimizer)
    StepLR(optimizer, 1)


HOOKS = {
    "before": lambda optimizer, act: optimizer.register_step_pre_hook(act),
    "after": lambda optimizer, act: optimizer.register_step_post_hook(act),
    "global_before": lambda optimizer, act: register_optimizer_step_pre_hook(act),
    "global_after": lambda optimizer, act: register_optimizer_step_post_hook(act),
    "wrapped": lambda optimizer, act: setattr(optimizer, "step", after(optimizer.step, act)),
    "gradient": lambda optimizer, act: optimizer.param_groups[0]["params"][0].register_post_accumulate_grad_hook(act),
    **{hook.__name__: hook for hook in (wraps_the_class, wraps_a_scheduler, is_wrapped_by_a_scheduler)},
}


def train(hook, when, strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, 128))
    optimizer, weight = SGD(model.parameters(), 0.1, momentum=0.9), model[0].weight

    def act(*given):
        if given and given[0] is weight:
            weight.grad.mul_(0.5)
        else:
            weight.data.mul_(0.5)

    with contextlib.ExitStack() as stack:
        fitted = strategy and stack.enter_context(fit(model, optimizer, strategy=strategy, accumulate=2))
        for number, x in enumerate(torch.randn(12, 8, 128)):
            if number == when and (handle := HOOKS[hook](optimizer, act)):
                stack.enter_context(handle)
            if fitted:
                fitted.step(lambda x: model(x).square().mean(), x)
                continue
            (model(x).square().mean() / 2).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("when", "strategy"), [(0, "offload"), (3, "offload"), (8, "none")])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_has_its_effect(hook, when, strategy):
    torch.testing.assert_close(train(hook, when, strategy), train(hook, when, None), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_scheduler_is_no_hook(kind):
    optimizer = kind(nn.Linear(2, 2).parameters())
    assert is_streamable(optimizer)
    StepLR(optimizer, 1)
    assert is_streamable(optimizer)
