"""What compat/graph.py relies on. A failure here names the part that a new torch has changed."""

import torch

from tightfit.engine.compat import graph
from tightfit.engine.compat.autograd import next_node_number


def test_nodes_are_numbered_by_age_and_a_leaf_comes_last():
    earlier = torch.ones(1, requires_grad=True) * 2
    now = next_node_number()
    later, leaf = earlier * 2, earlier.grad_fn.next_functions[0][0]
    assert earlier.grad_fn._sequence_nr() < now <= later.grad_fn._sequence_nr() < leaf._sequence_nr()


def test_emptying_a_table_of_hooks_removes_them():
    weight, calls = torch.ones(1, requires_grad=True), []
    assert graph.gradient_hooks(weight) is graph.accumulation_hooks(weight) is None
    weight.register_hook(calls.append)
    weight.register_post_accumulate_grad_hook(calls.append)
    for table in (graph.gradient_hooks(weight), graph.accumulation_hooks(weight)):
        assert list(table.values()) == [calls.append]
        table.clear()
    weight.sum().backward()
    assert calls == []


def test_the_inside_of_a_custom_function_is_told_from_no_grad():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(graph.is_in_custom_function())

    with torch.no_grad():
        assert not graph.is_in_custom_function()
    assert Asking.apply(torch.ones(1))


def test_an_ordinary_empty_result_is_no_checkpoint_anchor():
    assert not graph.is_checkpoint_anchor(torch.empty(0, requires_grad=True) * 2)
