"""Keep the runtime out of Dynamo's sight, so that ``torch.compile`` makes and picks the graphs that it does without us.

Another graph would fuse other operators, and give other bits.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import _global_module_registration_hooks, _global_parameter_registration_hooks

from .patching import lifted, replaced

_ENGINE = __name__.rsplit(".", 2)[0]
# The folders whose code may be called from within a compiled function. The models' code is to be compiled.
_NEVER_TRACED = ("api", "control", "profiling", "runtime", "memory", "compat", "planning", "residency", "distributed")


def import_compiler() -> None:
    import torch._dynamo  # noqa: F401


def allow_graphs(count: int) -> None:
    """For one function. Past its limit, Dynamo would leave the function uncompiled."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, count)


class _Call(NamedTuple):
    setting: bool
    entered: ExitStack


@contextmanager
def around_compiled_calls(around: Callable[..., AbstractContextManager[Any]]) -> Iterator[None]:
    """Run each call of a compiled function within ``around(function, args, kwargs)``, whenever it was compiled.

    Dynamo's wrapper changes a setting before it looks for a graph, and hands the earlier value back at its end. Those
    two calls serve as the hooks that it does not offer.
    """
    from torch._dynamo import eval_frame

    _never_trace_the_runtime()
    change = eval_frame.set_skip_guard_eval_unsafe

    def enter_or_leave(setting: Any) -> Any:
        if isinstance(setting, _Call):
            # Since torch 2.12 the wrapper is about to put back the dispatch keys that it found just after we entered.
            getattr(torch._C, "_dynamo_restore_local_dispatch_key_set", tuple)()
            try:
                setting.entered.close()
            finally:
                getattr(torch._C, "_dynamo_save_local_dispatch_key_set", tuple)()
            return change(setting.setting)
        if (caller := sys._getframe(1)).f_code.co_name != "compile_wrapper":
            return change(setting)
        entered = ExitStack()
        entered.enter_context(around(*map(caller.f_locals.get, ("fn", "args", "kwargs"))))
        return _Call(change(setting), entered)

    with replaced(eval_frame, {"set_skip_guard_eval_unsafe": enter_or_leave}):
        yield


@contextmanager
def around_compiling(around: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Compile each frame, and each backward graph, within ``around()``."""
    from torch._dynamo import callback_handler

    install = callback_handler.install_callbacks

    @contextmanager
    def compiling(*args: Any) -> Iterator[None]:
        with around(), install(*args):
            yield

    # ``torch.compiler.reset`` would remove a callback that is registered in the public way.
    with replaced(callback_handler, {"install_callbacks": compiling}):
        yield


@contextmanager
def without_traced_patches() -> Iterator[None]:
    """Lift what Dynamo would trace into: our patches of modules and of updates, and our hooks on modules."""
    tables: tuple[dict[int, Any], ...] = (_global_module_registration_hooks, _global_parameter_registration_hooks)
    with lifted(_is_traced), ExitStack() as stack:
        for table in tables:
            ours = [key for key, hook in table.items() if str(getattr(hook, "__module__", "")).startswith(_ENGINE)]
            stack.callback(table.update, {key: table.pop(key) for key in ours})
        yield


def _is_traced(owner: object) -> bool:
    return owner is torch.nn.Module or getattr(owner, "__name__", "").startswith("torch.optim.")


@cache
def _never_trace_the_runtime() -> None:
    from torch._dynamo import trace_rules

    trace_rules.SKIP_DIRS.extend(f"{Path(__file__).parent.parent / folder}/" for folder in _NEVER_TRACED)
    trace_rules._recompile_re()
