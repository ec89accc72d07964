"""Both dispatch hooks hand over the operators on plain tensors, and nothing else changes."""

import threading
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from watching import is_watched, needs_key

from tightfit.engine.compat import dispatch_hooks
from tightfit.engine.compat.dispatch import without_modes
from tightfit.engine.compat.tensors import storage_of
from tightfit.engine.memory.tier import free

VIEWS = {
    "view": lambda x: x.view(-1),
    "_unsafe_view": lambda x: torch.ops.aten._unsafe_view(x, [24]),
    "_reshape_alias": lambda x: torch.ops.aten._reshape_alias(x, [24], [1]),
    "alias": lambda x: x[...],
    "detach": lambda x: x.detach(),
    "as_strided": lambda x: x.as_strided((2, 2), (1, 2)),
    "expand": lambda x: x.expand(4, 2, 6),
    "permute": lambda x: x.permute(2, 0, 1),
    "t": lambda x: x[:, 0].t(),
    "transpose": lambda x: x.transpose(0, 2),
    "unsqueeze": lambda x: x[None],
    "squeeze": lambda x: (x.squeeze(), x.squeeze(1), x.squeeze((0, 1))),
    "slice": lambda x: x[1:],
    "select": lambda x: x[1],
    "narrow": lambda x: x.narrow(0, 1, 2),
    "split": lambda x: x.split(2),
    "split_with_sizes": lambda x: x.split([1, 3]),
    "unbind": lambda x: x.unbind(),
}


class Doubled(torch.Tensor):
    """It computes even for a view."""

    @staticmethod
    def __new__(cls, half):
        tensor = torch.Tensor._make_wrapper_subclass(cls, half.shape)
        tensor.half_of = half
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(args[0].half_of * 2, *args[1:], **kwargs or {})


def listening():
    seen = []

    def handler(func, args, kwargs):
        seen.append(func.overloadpacket.__name__)
        return func(*args, **kwargs)

    return dispatch_hooks.make_dispatch_hook(handler), seen


def test_only_this_thread_is_seen_and_only_while_the_hook_is_on(either_hook):
    (hook, seen), x = listening(), torch.ones(3)
    with hook.on():
        x.sin()
        with without_modes():
            x.cos()
        (thread := threading.Thread(target=x.tan)).start()
        thread.join()
        assert hook.is_on()
    x.exp()
    assert seen == ["sin"] and not (hook.is_on() or is_watched())


def test_a_handler_gets_its_own_operators_only_if_it_asks(either_hook):
    seen = []

    def handler(func, args, kwargs):
        seen.append(func.overloadpacket.__name__)
        if seen == ["sin"]:
            args[0].cos()
            with hook.reentered():
                args[0].tan()
            args[0].exp()
        return func(*args, **kwargs)

    hook, x = dispatch_hooks.make_dispatch_hook(handler), torch.ones(3)
    with hook.on():
        x.sin().neg()
    assert seen == ["sin", "tan", "neg"]


def test_the_hook_is_still_on_after_an_operator_s_error(either_hook):
    (hook, seen), x, y = listening(), torch.ones(3), torch.ones(4)
    with hook.on():
        with pytest.raises(RuntimeError, match="must match the size"):
            x + y
        x.neg()
    assert seen == ["add", "neg"]


def test_a_bypassed_hook_sees_nothing_until_it_resumes(either_hook):
    (hook, seen), x = listening(), torch.ones(3)
    with hook.bypassed(lambda: None):
        x.sin()
        assert hook.resume()
        x.cos()
    x.tan()
    assert seen == ["cos"]


def test_resuming_in_inference_mode_is_said_not_to_last(either_hook):
    hook, _ = listening()
    with hook.bypassed(lambda: None), torch.inference_mode():
        assert not hook.resume()


@pytest.mark.skipif(not dispatch_hooks.HIDDEN_VIEWS, reason="this torch cannot keep a freed storage's size")
@pytest.mark.parametrize("name", VIEWS)
def test_a_hidden_view_needs_no_memory_and_calls_nothing_that_is_seen(either_hook, name):
    (hook, seen), x = listening(), torch.ones(4, 1, 6)
    assert set(VIEWS) == {name.split(".")[1] for name in dispatch_hooks.HIDDEN_VIEWS}
    free(storage_of(x))
    with hook.on():
        with hook.hiding_views():
            VIEWS[name](x)
        x.view(-1)
    assert seen == ["view"]


def test_what_a_subclass_computes_for_a_hidden_view_is_seen(either_hook):
    (hook, seen), x = listening(), Doubled(torch.ones(2, 3))
    with hook.on(), hook.hiding_views(), torch.no_grad():
        assert x.t().shape == (3, 2)
    assert "mul" in seen


def test_a_mode_inside_the_hook_works_and_hides_nothing(either_hook):
    (hook, seen), x = listening(), torch.ones(4, 4)
    with hook.on(), FlopCounterMode(display=False) as counter:
        x @ x
    assert "mm" in seen and counter.get_total_flops() == 2 * 4**3


def test_a_tensor_can_become_a_subclass(either_hook):
    class Marked(torch.Tensor):
        pass

    with listening()[0].on():
        assert type(nn.Parameter(torch.ones(2))) is nn.Parameter
        assert type(torch.ones(2).as_subclass(Marked)) is Marked


@needs_key
def test_a_key_that_a_guard_puts_back_goes_off_again():
    with (guard := ExitStack()), listening()[0].on():
        guard.enter_context(torch.inference_mode(False))
    torch.ones(1)
    assert not is_watched()


@needs_key
def test_a_key_that_is_taken_is_left_alone():
    assert torch._C._dispatch_has_backend_fallback(dispatch_hooks.HOOK_KEY)
    assert not dispatch_hooks._claim_key.__wrapped__()
