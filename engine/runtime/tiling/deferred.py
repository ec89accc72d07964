"""The tensor that a model gets in place of a result that is not computed yet."""

from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from ...compat.dispatch import without_modes
from ...compat.memory import bar_access
from ...compat.ownership import count_views
from ...compat.tensors import exchange, storage_of
from ...compat.wrappers import Wrapper
from ...spec.errors import Unsupported
from ...spec.spelling import strategies
from ..operators import OperatorInfo, describe
from ..replay import View
from .chains import Input, Node

_NUMBERS = count()


def _unseen_read() -> str:
    return (
        "A result that is computed in tiles, such as the logits, was read in a way that PyTorch's dispatcher does not "
        "see: by C++ code that was not given it, or after an assignment to another tensor's .data. "
        f"Use {strategies('region', 'none')}."
    )


class Owner(Protocol):
    def dispatch(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator that has a deferred argument."""

    def fill(self, contents: "Contents") -> None:
        """Compute them whole."""


class Source:
    """A real storage that graphs read, held through a tensor that nothing else has. It is not written while they do."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach()  # An absent storage may have no size until an operator touches it.
        self.elements = tensor.as_strided((storage_of(tensor).nbytes() // tensor.element_size(),), (1,), 0)
        self.input = Input(tensor.dtype)

    @property
    def storage(self) -> UntypedStorage:
        return storage_of(self.elements)

    @property
    def is_shared(self) -> bool:
        """Whether anything but the graphs can read or write it."""
        return count_views(self.storage) > 1

    def move_to_copy(self) -> None:
        self.elements = self.elements.clone()


class Contents:
    """What a deferred tensor and its views share, as others share a storage: a graph, until the bytes are needed."""

    def __init__(self, owner: Owner, node: Node, sources: set[Source], device: torch.device) -> None:
        self.owner, self.sources, self.device = owner, sources, device
        self.nbytes, self.number = node.like.nbytes, next(_NUMBERS)
        self.node: Node | None = node
        self.elements: Tensor | None = None


def _on_bytes(name: str) -> Callable[..., Any]:
    """A method that reads memory without calling an operator."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.plain(), name)(*args, **kwargs)

    return method


class Deferred(Wrapper):
    contents: Contents

    @classmethod
    def of(cls, contents: Contents, meta: Tensor) -> "Deferred":
        tensor = cls.like(meta, contents.device)
        tensor.contents = contents
        bar_access(storage_of(tensor), _unseen_read())
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override, unused-ignore]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return deferred_in(args, kwargs or {})[0].contents.owner.dispatch(describe(func), args, kwargs or {})

    def meta(self) -> Tensor:
        with without_modes():
            elements = torch.empty(self.contents.nbytes // self.element_size(), dtype=self.dtype, device="meta")
            return View.of(self, 0).on(storage_of(elements))

    def filled(self) -> Tensor:
        """The same view of real memory, for a kernel."""
        if self.contents.elements is None:
            self.contents.owner.fill(self.contents)
        assert self.contents.elements is not None
        return self.contents.elements.as_strided(self.shape, self.stride(), self.storage_offset())

    def plain(self) -> Tensor:
        """The same view of real memory, for the model."""
        return self.filled().detach().requires_grad_(self.requires_grad)

    @property
    def data(self) -> Tensor:  # type: ignore[override, unused-ignore]
        return vars(torch.Tensor.__base__)["data"].__get__(self)

    @data.setter
    def data(self, _: Tensor) -> None:
        raise Unsupported(
            "The model assigned to the .data of a result that is computed in tiles, such as the logits. "
            f"Use .data.copy_(), or {strategies('region')}."
        )

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.plain().__cuda_array_interface__

    def __coerce_same_metadata_as_tangent__(self, *_: Any) -> Tensor:
        """A compiled backward takes only plain gradients."""
        return as_plain(self)

    def __repr__(self) -> str:  # type: ignore[override, unused-ignore]
        return repr(self.plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # which says why it cannot
        return self.filled().clone().requires_grad_(self.requires_grad)

    tolist, numpy, data_ptr, const_data_ptr, untyped_storage, storage, __dlpack__, __reduce_ex__ = map(  # type: ignore[assignment, unused-ignore]
        _on_bytes,
        ("tolist", "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "__dlpack__", "__reduce_ex__"),
    )


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Deferred) -> Tensor:
        return tensor.filled().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        return gradient


def as_plain(tensor: Deferred) -> Tensor:
    """The same view of real memory, through which gradients reach it."""
    return _Filled.apply(tensor)


def become_plain(tensor: Deferred) -> None:
    """For code that asks for its arguments' types, as Dynamo does, and whose arguments cannot be replaced."""
    exchange(tensor, as_plain(tensor))


def deferred_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Deferred]:
    items = (part for item in (*args, *kwargs.values()) for part in (item if type(item) in (list, tuple) else (item,)))
    return [item for item in items if isinstance(item, Deferred)]


def node_of(tensor: object) -> Node | None:
    return tensor.contents.node if isinstance(tensor, Deferred) else None
