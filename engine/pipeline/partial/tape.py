"""A record of what each call in the model's forward returned, from which a later stage retraces it for free.

A tensor is written as its number and anything else by value, so a branch on ``.item()`` or on a length goes the
same way on every stage.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...batches.containers import tensors_in
from .absent import refusal
from .encoding import NotData, decode, encode
from .live import Numbering

# An event is a call's name, one of these kinds, and the kind's own data, which JSON can hold.
Event = tuple[str, int, Any]
_TENSOR, _ARGUMENT, _VALUE, _RAISED, _LOCAL, _HANDLE, _HISTORY = range(7)
BATCH = "the batch"  # the name of a tape's first event


def record(name: str, result: Any, args: tuple, numbering: Numbering, *, torch_function: bool) -> Event:
    if isinstance(result, Tensor):
        if numbering.number(result) is None:
            # A weight or buffer that comes back as it went in, as from `.to()`: each stage has its own object.
            for position, argument in enumerate(args):
                if argument is result:
                    return name, _ARGUMENT, position
        return name, _TENSOR, _reference(result, numbering)
    if torch_function and _is_local(name, result, args):
        return name, _LOCAL, None
    if isinstance(result, RemovableHandle):
        return name, _HANDLE, None
    if isinstance(result, torch.autograd.graph.Node):
        return name, _HISTORY, None
    try:
        # A batch may hold what no stage looks at, such as a tokenizer's own record of each text.
        return name, _VALUE, encode(result, partial(_reference, numbering=numbering), lenient=name == BATCH)
    except NotData as error:
        raise refusal(f"the {error} from `{name}` cannot be sent to another process") from error


def record_error(name: str, error: Exception, numbering: Numbering) -> Event:
    return name, _RAISED, encode(error, partial(_reference, numbering=numbering), lenient=True)


def replay(event: Event, call: Callable[[], Any], args: tuple, tensor: Callable[[int, bool], Tensor]) -> Any:
    """Return what the recorded call returned. ``tensor`` maps a number, and whether on the CPU, to a tensor."""
    name, kind, data = event
    if kind == _TENSOR:
        return tensor(*data)
    if kind == _ARGUMENT:
        return args[data]
    if kind == _LOCAL:
        return call()
    if kind == _HANDLE:
        return RemovableHandle(OrderedDict())
    if kind == _HISTORY:
        return _History()
    value = decode(data, lambda reference: tensor(*reference))
    if kind == _RAISED:
        raise value if isinstance(value, Exception) else refusal(f"it catches an error of `{name}` that cannot be sent")
    return value


class _History:
    """A ``grad_fn`` that lives in an earlier stage. All that can be learnt from it is that it is not None."""

    def __getattr__(self, name: str) -> NoReturn:
        raise refusal(f"it uses `grad_fn.{name}` of a tensor from before a cut")


def _reference(tensor: Tensor, numbering: Numbering) -> tuple[int, bool]:
    number = numbering.number(tensor)
    return numbering.add(tensor) if number is None else number, tensor.is_cpu


def _is_local(name: str, result: Any, args: tuple) -> bool:
    """Each stage has its own device, and makes for itself a call that only switches a mode, such as `no_grad`."""
    return isinstance(result, torch.device) or name == "get_device" or next(tensors_in((args, result)), None) is None
