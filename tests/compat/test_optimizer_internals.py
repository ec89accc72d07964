"""What we assume of PyTorch's optimizers and of the operators that they call."""

import inspect

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tightfit.engine.compat.dispatch import schema_of
from tightfit.engine.compat.list_operators import foreach_names, fused_step_names
from tightfit.engine.compat.optimizers import attributes_without_hooks, update_functions, without_global_hooks


def schemas(names):
    for name in names:
        _, base, way = name.split(".")
        yield schema_of(getattr(getattr(torch.ops.aten, base), way))


def test_a_fused_step_takes_weights_then_gradients():
    assert "aten._fused_adamw_.default" in fused_step_names()
    for schema in schemas(fused_step_names()):
        assert [a.name for a in schema.arguments[:2]] == ["self", "grads"], f"{schema.name} has another order"
        assert all(a.kwarg_only or str(a.type) == "List[Tensor]" for a in schema.arguments)


def test_a_foreach_operator_returns_nothing_or_a_list():
    assert "aten._foreach_norm.Scalar" in foreach_names()
    for schema in schemas(foreach_names()):
        assert [str(r.type) for r in schema.returns] in ([], ["List[Tensor]"]), f"{schema.name} cannot be split"


def test_an_update_function_takes_the_weights_first():
    for module, name in update_functions():
        assert next(iter(inspect.signature(getattr(module, name)).parameters)) == "params", name


def test_a_copy_steps_with_no_hook():
    calls, optimizer = [], torch.optim.SGD([torch.ones(1, requires_grad=True)])
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    twin = object.__new__(type(optimizer))
    vars(twin).update(attributes_without_hooks(optimizer))
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        with without_global_hooks():
            twin.step()
        assert not calls, "an optimizer keeps its step hooks under other names"
        optimizer.step()
    assert calls == ["global", "own"]
