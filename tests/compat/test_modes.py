"""What compat/modes.py relies on. A failure here names the part that a new torch has changed."""

import torch
from torch.overrides import TorchFunctionMode

from tightfit.engine.compat import modes
from tightfit.engine.compat.dispatch import DispatchMode, without_modes
from tightfit.engine.compat.tensors import storage_of


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Operators(DispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def test_only_the_top_function_mode_leaves_the_stack_and_it_returns():
    with Functions() as lower, Functions() as top:
        with modes.off_the_stack(lower), modes.off_the_stack(top):
            torch.ones(1)
        torch.zeros(1)
    assert (lower.seen, top.seen) == ([torch.ones, torch.zeros], [torch.zeros])


def test_a_function_mode_is_given_the_known_storage_queries():
    tensor = torch.ones(1)
    with Functions() as mode:
        _ = tensor.layout, tensor.is_nested, storage_of(tensor)
    assert set(mode.seen) == modes.STORAGE_QUERIES


def test_a_dispatch_mode_can_be_bypassed_and_seen_again_in_there():
    with Operators() as mode:
        in_sight = modes.dispatching_as_now()
        with without_modes():
            torch.ones(1)
            assert modes.are_modes_bypassed() and mode.count == 0
            with in_sight():
                torch.ones(1)
                assert not modes.are_modes_bypassed() and mode.count == 1


def test_a_subclass_can_be_passed_by():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    tensor = torch.ones(2).as_subclass(Refusing)
    with modes.without_subclass_functions():
        assert tensor.shape == (2,)
