"""The operators behind ``torch.distributed``, and the handles that they return."""

from typing import Any

import torch

from .dispatch import schema_of

_NAMESPACES = ("c10d", "_c10d_functional")


def collective_names() -> list[str]:
    """As in ``c10d.allreduce_.default``. Sending and receiving are among them."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return [f"{space}.{name}.default" for space, _, name in names if space in _NAMESPACES and "wait" not in name]


def wait_for(result: Any) -> None:
    """Until the collective has ended. On a GPU it is the current stream that waits, and not the host."""
    last = result[-1] if isinstance(result, tuple) else result
    if isinstance(last, torch.ScriptObject):
        if (work := torch.distributed.Work.unbox(last)) is not None:
            work.wait()
    elif last is not None:
        for tensor in last if isinstance(last, list) else [last]:
            torch.ops._c10d_functional.wait_tensor(tensor)


def as_if_done(operator: Any, args: tuple[Any, ...]) -> Any:
    """What an operator of ``c10d`` returns, with nothing sent."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (None, work, (args[0], work))[len(schema_of(operator).returns)]
