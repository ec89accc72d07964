"""State of any shape as JSON beside named tensors, and the way back.

A tensor subclass is saved as its parts and the name of its class. Loading looks that up among the classes that the
job has imported already, so a checkpoint cannot make it import or call anything else.
"""

import ast
import itertools
import random
import sys
from collections import deque
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..compat.saved_state import put_together, take_apart
from ..compat.tensors import is_wrapper
from ..distributed.tagged_json import from_json, to_json
from ..spec.errors import ConfigError, TightfitError
from .tensor_file import Stored

# A checkpoint names a generator's kind by its place here.
GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_NUMPY_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Adds the value's tensors to ``tensors``, under names that begin with ``name``."""
    return to_json(value, partial(_pack_other, tensors), name)


def unpack(value: Any, stored: Mapping[str, Stored], like: Tensor | None) -> Any:
    """Tensors go beside ``like``, with its layout where the shapes agree; without it, on the host."""
    return from_json(value, partial(_unpack_other, stored, like))


def plain_parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The tensor, or those inside it."""
    if not is_wrapper(tensor):
        return {name: tensor}
    inner = (plain_parts(f"{name}/{key}", part) for key, part in _taken_apart(tensor, name)[0].items())
    return {key: part for parts in inner for key, part in parts.items()}


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8).clone())
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, numpy.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _pack_other(tensors: dict[str, Tensor], value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, Tensor) and is_wrapper(value):
        made_of = [*_taken_apart(value, name), list(value.shape), list(value.stride())]
        return {"wrapper": _class_name(value), "of": [pack(item, name, tensors) for item in made_of]}
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name} | ({} if type(value) in (Tensor, nn.Parameter) else {"class": _class_name(value)})
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, numpy.number | numpy.bool_):
        return {"numpy": value.dtype.name, "value": pack(value.item(), name, tensors)}
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcSU":
        tensors[name] = torch.from_numpy(numpy.require(value, requirements=["C", "W"]).reshape(-1).view("u1"))
        return {"array": name, "type": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, GENERATORS):
        kind = next(index for index, each in enumerate(GENERATORS) if isinstance(value, each))
        device = value.device.type if isinstance(value, torch.Generator) else None
        return {"generator": kind, "on": device, "state": pack(generator_state(value), name, tensors)}
    if isinstance(value, set | frozenset | deque):
        kind_name = next(each.__name__ for each in (set, frozenset, deque) if isinstance(value, each))
        return {"items": pack(list(value), name, tensors), "in": kind_name, "most": getattr(value, "maxlen", None)}
    if isinstance(value, bytes | complex):
        return {"bytes": value.hex()} if isinstance(value, bytes) else {"complex": [value.real, value.imag]}
    if isinstance(value, itertools.count):
        return {"count": repr(value).removeprefix("count(").removesuffix(")")}  # its next value, and its step
    raise TightfitError(
        f"A checkpoint cannot hold {name}, a {type(value).__name__}. Use tensors, numbers, text, lists or dicts."
    )


def _unpack_other(stored: Mapping[str, Stored], like: Tensor | None, value: dict[str, Any]) -> Any:
    if "wrapper" in value:
        return put_together(_find_class(value["wrapper"]), *unpack(value["of"], stored, like))
    if "dtype" in value:
        return vars(torch)[value["dtype"]]
    if "device" in value:
        return like.device if like is not None and value["device"] != "cpu" else torch.device("cpu")
    if "numpy" in value:
        return numpy.dtype(value["numpy"]).type(unpack(value["value"], stored, like))
    if "array" in value:
        entry, kind = stored[value["array"]], numpy.dtype(value["type"])
        return numpy.fromfile(entry.path, "u1", entry.elements, offset=entry.offset).view(kind).reshape(value["shape"])
    if "generator" in value:
        return _generator(GENERATORS[value["generator"]], value["on"], unpack(value["state"], stored, None))
    if "items" in value:
        items = unpack(value["items"], stored, like)
        if value["in"] == "deque":
            return deque(items, value["most"])
        return set(items) if value["in"] == "set" else frozenset(items)
    if "bytes" in value or "complex" in value:
        return bytes.fromhex(value["bytes"]) if "bytes" in value else complex(*value["complex"])
    if "count" in value:
        return itertools.count(*ast.literal_eval(f"[{value['count']}]"))
    entry = stored[value["tensor"]]
    if like is not None and tuple(like.shape) == entry.shape and not is_wrapper(like):
        tensor = torch.empty_like(like, dtype=entry.dtype)
    else:
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu" if like is None else like.device)
    entry.read_into(tensor)
    return tensor.as_subclass(_find_class(value["class"])) if "class" in value else tensor


def _generator(kind: Any, device: str | None, state: Any) -> Any:
    if isinstance(state, dict):
        bits = {name: getattr(numpy.random, name) for name in _NUMPY_GENERATORS}[state["bit_generator"]]
        generator = kind(bits())
    else:
        generator = kind(device) if device else kind()
    set_generator_state(generator, state)
    return generator


def _taken_apart(wrapper: Tensor, name: str) -> tuple[dict[str, Tensor], Any]:
    if (parts := take_apart(wrapper)) is None:
        raise TightfitError(
            f"A checkpoint cannot hold {name}: its class, {type(wrapper).__name__}, does not say what it is made of. "
            "Give the class PyTorch's methods for flattening and unflattening a tensor subclass."
        )
    return parts


def _class_name(tensor: Tensor) -> str:
    return f"{type(tensor).__module__}:{type(tensor).__qualname__}"


def _find_class(name: str) -> type[Tensor]:
    module, _, path = name.partition(":")
    found = reduce(
        lambda holder, key: getattr(holder, "__dict__", {}).get(key), path.split("."), sys.modules.get(module)
    )
    if not (isinstance(found, type) and issubclass(found, Tensor)):
        raise ConfigError(
            f"The checkpoint holds a {path} from {module}, a tensor class that this job has not imported. "
            "Resume with the optimizer and the library versions that wrote it."
        )
    return found
