"""What the runtime must know of an operator, read once from its schema."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.dispatch import kernel_of, parse_schema, schema_of
from ..compat.operator_traits import BATCH_NORM_TRAINING, BATCH_NORMS, PYTORCH_NAMESPACES, STATEFUL, UNDECLARED_WRITES
from ..compat.tensors import is_wrapper, is_zero_tensor, sparse_parts

# They replace every element, so what was there before does not matter to a replay.
_OVERWRITES = {"bernoulli_", "uniform_", "normal_", "exponential_", "random_", "fill_", "zero_", "copy_"}
_RESIZES = {"resize_", "resize_as_", "set_"}
# Their output is left to be filled, perhaps by code that the runtime cannot see.
_UNFILLED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# Ruling these out by type is several times faster than asking whether they are tensors.
SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})


class OperatorInfo:
    def __init__(self, func: Any) -> None:
        schema = schema_of(func)
        namespace, _, base = schema.name.partition("::")
        self.func = func
        self.call = kernel_of(func)
        self.name: str = str(func)
        self.base: str = base
        self.argument_names = [argument.name for argument in schema.arguments]
        self.resizes = base in _RESIZES or any(argument.is_out for argument in schema.arguments)
        self.writes = [i for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
        if torch.Tag.inplace_view in func.tags and not self.resizes:
            self.writes = []
        # An extension's operator that returns nothing is called for its writes, whichever its schema declares.
        if namespace == "c10d" or (namespace != "aten" and (not schema.returns or base.endswith("_"))):
            self.writes = list(range(len(schema.arguments)))
        self.writes += UNDECLARED_WRITES.get(base, ())
        self.statistics = BATCH_NORMS.get(base, ())
        self.allocates = self.resizes or any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns)
        self.may_write_unseen = namespace not in PYTORCH_NAMESPACES
        self.is_view = not (self.writes or self.allocates or self.may_write_unseen)
        first, *others = [str(argument.type) for argument in schema.arguments] or [""]
        # It makes and changes nothing, and its first argument is its only tensor.
        self.is_lone_view = self.is_view and first == "Tensor" and not any("Tensor" in kind for kind in others)
        self.is_unfilled = base in _UNFILLED
        self.overwrites = base in _OVERWRITES
        self.fills_out = False  # the same, of its ``out``
        self.is_random = torch.Tag.nondeterministic_seeded in func.tags
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags
        self.reads_data = self.has_dynamic_shape or torch.Tag.data_dependent_output in func.tags
        self.is_pointwise = torch.Tag.pointwise in func.tags
        self.changes_arguments = bool(self.writes or self.statistics)
        # Its arguments' shapes and options say how much it allocates.
        self.is_predictable = namespace == "aten" and not (self.resizes or self.has_dynamic_shape or base in STATEFUL)
        # Only PyTorch's own operators are known to be pure functions of their arguments.
        self.replayable = namespace == "aten" and not (
            self.resizes
            or self.is_unfilled
            or base in STATEFUL
            or base in UNDECLARED_WRITES
            or torch.Tag.nondeterministic_bitwise in func.tags
        )

    def argument(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[index] if index < len(args) else kwargs.get(self.argument_names[index])

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return [tensor for index in self.writes for tensor in tensors_in(self.argument(index, args, kwargs))]

    def updated_statistics(self, args: tuple[Any, ...]) -> tuple[int, ...]:
        """The arguments that this call writes and its outputs do not depend on. A replay passes None for them."""
        return self.statistics if self.statistics and args[BATCH_NORM_TRAINING] else ()


_KNOWN: dict[int, OperatorInfo] = {}


def describe(func: Any) -> OperatorInfo:
    # An operator's own hash is computed in Python, and this runs for every call.
    info = _KNOWN.get(id(func))
    if info is None:
        info = _KNOWN[id(func)] = OperatorInfo(func)
    return info


class Declared:
    """An operator that the dispatcher does not know, or of which more is known than its schema says."""

    def __init__(self, schema: Any, run: Callable[..., Any], tags: Sequence[torch.Tag] = (), **traits: Any) -> None:
        """``traits`` replace attributes of its ``OperatorInfo``."""
        self._schema = parse_schema(schema) if isinstance(schema, str) else schema
        self._run, self.tags, self.overloadpacket = run, tags, getattr(run, "overloadpacket", None)
        vars(describe(self)).update(traits, call=kernel_of(run))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __str__(self) -> str:
        return f"{self._schema.name.replace('::', '.')}.{self._schema.overload_name or 'default'}"


def tensors_in(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, (list, tuple)):
        for part in item:
            yield from tensors_in(part)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a strided view of one storage, and no more than that."""
    if is_wrapper(tensor):
        return False
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or is_zero_tensor(tensor))


def tensor_bytes(item: Any) -> int:
    """What copies of the tensors would take."""
    return sum(part.numel() * part.element_size() for t in tensors_in(item) for part in sparse_parts(t) or (t,))


def map_tensors(item: Any, convert: Any, kind: type = Tensor) -> Any:
    """A copy of an operator's arguments or results, with each ``kind`` in them converted."""
    if isinstance(item, kind):
        return convert(item)
    if type(item) in (list, tuple):
        return type(item)([part if type(part) in SCALARS else map_tensors(part, convert, kind) for part in item])
    if type(item) is dict:
        return {key: map_tensors(part, convert, kind) for key, part in item.items()}
    return item
