"""A record of what each call in the model's forward returned, from which a later stage retraces it for free.

A tensor is written as its number and anything else by value, so a branch on ``.item()`` or on a length goes the
same way on every stage.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .absent import refusal, tensors_in
from .live import Numbering

# An event is a call's name, one of these kinds, and the kind's own data.
Event = tuple[str, int, Any]
_TENSOR, _ARGUMENT, _SCALAR, _PICKLED, _RAISED, _LOCAL, _HANDLE, _HISTORY = range(8)
_SCALARS = (int, bool, float, str, torch.Size, torch.dtype)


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
    if result is None or type(result) in _SCALARS:
        return name, _SCALAR, result
    if isinstance(result, RemovableHandle):
        return name, _HANDLE, None
    if isinstance(result, torch.autograd.graph.Node):
        return name, _HISTORY, None
    try:
        return name, _PICKLED, dumps(result, lambda tensor: _reference(tensor, numbering))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise refusal(f"the {type(result).__name__} from `{name}` cannot be sent to another process") from error


def record_error(name: str, error: Exception) -> Event:
    return name, _RAISED, error


def replay(event: Event, call: Callable[[], Any], args: tuple, tensor: Callable[[int, bool], Tensor]) -> Any:
    """Return what the recorded call returned. ``tensor`` maps a number, and whether on the CPU, to a tensor."""
    _, kind, data = event
    if kind == _TENSOR:
        return tensor(*data)
    if kind == _SCALAR:
        return data
    if kind == _ARGUMENT:
        return args[data]
    if kind == _LOCAL:
        return call()
    if kind == _HANDLE:
        return RemovableHandle(OrderedDict())
    if kind == _HISTORY:
        return _History()
    if kind == _RAISED:
        raise data
    return loads(data, lambda reference: tensor(*reference))


class _History:
    """A ``grad_fn`` that lives in an earlier stage. All that can be learnt from it is that it is not None."""

    def __getattr__(self, name: str) -> NoReturn:
        raise refusal(f"it uses `grad_fn.{name}` of a tensor from before a cut")


def _reference(tensor: Tensor, numbering: Numbering) -> tuple[int, bool]:
    number = numbering.number(tensor)
    return numbering.add(tensor) if number is None else number, tensor.is_cpu


def _is_local(name: str, result: Any, args: tuple) -> bool:
    """Each stage has its own device, and makes for itself a call that only switches a mode, such as `no_grad`."""
    return isinstance(result, torch.device) or name == "get_device" or not (tensors_in(args) or tensors_in(result))


def dumps(value: Any, refer: Callable[[Tensor], Any]) -> bytes:
    """Pickle any structure, with what ``refer`` returns in the place of each tensor."""
    file = io.BytesIO()
    _Pickler(file, refer).dump(value)
    return file.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Tensor]) -> Any:
    return _Unpickler(io.BytesIO(data), resolve).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Tensor], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._refer = refer

    def persistent_id(self, obj: Any) -> Any:
        return self._refer(obj) if isinstance(obj, Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, resolve: Callable[[Any], Tensor]) -> None:
        super().__init__(file)
        self._resolve = resolve

    def persistent_load(self, pid: Any) -> Tensor:
        return self._resolve(pid)
