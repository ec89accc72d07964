"""Defer the operators of a chain, and compute it whole only where something needs that.

Executors see none of the deferred calls. They see the small operators on each range, and treat them as any others.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from ...compat.dispatch import is_in_backward
from ...compat.dispatch_hooks import DispatchHook
from ...compat.row_operators import SOFTMAX_GRADIENTS, SOFTMAXES
from ...compat.tensors import storage_of
from ...compat.wrappers import as_kernel, call_composite, is_composite, is_storing_gradient
from ...residency.graph import Value
from ..operators import OperatorInfo, describe, is_plain, tensors_in
from ..storages import Storages
from .chains import Node, Source, grain, ranges
from .deferred import Contents, Deferred, deferred_in, node_of
from .ends import ENDS
from .filling import fill, put_together, spent_source, take_apart
from .links import LINKS, Call, CannotTile, require
from .others import is_view, reads_only_shape, run_on_shape, run_whole, view
from .rule import ChainFinder, Rule, Start, tiles_for

# A chain that grows from layer to layer would be computed again and again, with all of its sources resident.
_DEEPEST, _MOST_SOURCES = 32, 3
# Room for the logits, their gradient, and whatever else their operators need.
_COPIES_WITH_EASE = 3
# In inference mode these arrive before they have called the operators that they consist of.
_COMPOSITES = {"linear", "matmul", "to", "contiguous", "reshape", "flatten"}
_NORMALIZING = {*SOFTMAXES, "logsumexp"}
_SOFTMAX_LIKE = {*_NORMALIZING, *SOFTMAX_GRADIENTS, "log_softmax", "softmax", "cross_entropy_loss"}
_STARTS = {*LINKS, *_SOFTMAX_LIKE, *_COMPOSITES}


class Witness(Protocol):
    """Is told what would have run, had nothing been deferred."""

    def untiled(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None: ...

    def filled(self, contents: Contents) -> None: ...


class Tiler:
    def __init__(self, storages: Storages, hook: DispatchHook) -> None:
        self._storages, self._hook, self._device = storages, hook, storages.device.torch_device
        self.rule: Rule | ChainFinder | None = None
        self.is_on = False  # whether operators on real tensors have to be shown to it
        self.witness: Witness | None = None
        self.sources: WeakSet[Source] = WeakSet()
        self.is_in_tiles = False  # whether the operators that run now stand for a larger one
        self.held: list[Value] = []  # what stays resident from the first tile to the last
        self._is_suspended = False
        self._contents: WeakSet[Contents] = WeakSet()

    # What the runtime calls

    def follow(self, rule: Rule | ChainFinder | None) -> None:
        """Start chains by this rule from now on. Those that were kept from before are still watched."""
        self.rule, self.witness = rule, None
        self.is_on = rule is not None or bool(self.sources)

    def intercept(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For an operator on real tensors: its result if it starts a chain, else NotImplemented."""
        if self.is_in_tiles:
            if not is_composite(info.func):
                return NotImplemented
            with self._hook.reentered():
                return call_composite(info.func, args, kwargs)
        if info.writes or info.statistics:
            if self.sources:
                with self._hook.reentered():
                    for tensor in (*info.written(args, kwargs), *(args[i] for i in info.updated_statistics(args))):
                        self.before_write(tensor)
            return NotImplemented
        if info.base not in _STARTS or not self._starts(info, args):
            return NotImplemented
        with self._hook.reentered():
            if is_composite(info.func):
                return call_composite(info.func, args, kwargs)
            return self._tiled(info, args, kwargs)

    def before_write(self, tensor: Tensor | None) -> None:
        """Chains that read a tensor's storage get a copy of it."""
        if self.is_on and self.sources and tensor is not None and is_plain(tensor) and not self.is_in_tiles:
            storage = storage_of(tensor)
            self._copy([source for source in self.sources if source.storage is storage])

    def let_go(self) -> None:
        """Before writes that the runtime will not see: copy the sources that other code could change."""
        if self.sources:
            self._copy([source for source in self.sources if source.is_shared])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Defer nothing within this. For an optimizer's step, whose results outlive the pass."""
        self.let_go()
        before, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = before

    # What a deferred tensor calls

    def dispatch(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_composite(info.func):
            return call_composite(info.func, args, kwargs)
        is_pending = bool(args and node_of(args[0]))
        if is_pending and reads_only_shape(info, args[0]):
            return run_on_shape(info, args, kwargs)
        if is_pending and is_view(info):
            result = view(info, args, kwargs)
        elif any(map(node_of, deferred_in(args, kwargs))) and self._may_defer():
            result = (self._in_place if info.writes else self._tiled)(info, args, kwargs)
        else:
            result = NotImplemented
        return run_whole(info, args, kwargs) if result is NotImplemented else result

    def fill(self, contents: Contents) -> None:
        node, device, rule = contents.node, contents.device, self.rule
        assert node is not None
        if isinstance(rule, ChainFinder) and not node.has_softmax:
            rule.note_needed_whole(node.height, node.width)
        spans = ranges(node.height, self._tiles_of(node.height * node.width, node), device)
        needed = {s for other in self._contents if other is not contents and other.node for s in other.node.sources}
        spent = spent_source(node, spans, needed, device)
        # Logits that the script keeps cannot be written over, but they can leave before their gradient is whole.
        is_beside = not spent and 2 * sum(source.elements.nbytes for source in node.sources) >= node.nbytes
        if is_beside and is_in_backward() and rule and _COPIES_WITH_EASE * node.nbytes > rule.room:
            with self._in_tiles():
                tiles = take_apart(node, spans, device, self._hold)
            with self._in_tiles():
                elements = put_together(node, spans, tiles, device, self._hold)
        else:
            with self._in_tiles():
                elements = fill(node, spans, spent, device, self._hold)
        contents.node, contents.elements = None, elements
        if self.witness:
            self.witness.filled(contents)

    # Starting and extending a chain

    def _may_defer(self) -> bool:
        return self.rule is not None and not self._is_suspended and self._hook.is_on() and not is_storing_gradient()

    def _starts(self, info: OperatorInfo, args: tuple[Any, ...]) -> bool:
        rule = self.rule
        if rule is None or self._is_suspended:
            return False
        tensors = [item for item in args if isinstance(item, Tensor) and is_plain(item) and item.dim()]
        shape, kind = _outline(info, args, tensors)
        if len(shape) < 2 or not rule.starts(shape, kind) or is_storing_gradient():
            return False
        if kind is Start.PRODUCT:
            return rule.splits_products
        return kind is Start.SOFTMAX or not any(self._lasts(tensor) for tensor in tensors if tensor.shape == shape)

    def _lasts(self, tensor: Tensor) -> bool:
        """Whether it outlives the pass, as weights, optimizer state and data do. So may what is computed from it."""
        value, ledger = self._storages.find(storage_of(tensor)), self._storages.ledger
        return value is None or not value.nbytes or value.queue is ledger.persistent or value.queue is ledger.streamed

    def _tiled(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = self._call(info, args, kwargs)
            with self._in_tiles():
                result = self._end(call) if info.base in ENDS and _ends_chain(call) else self._defer(call)
        except CannotTile:
            return NotImplemented
        if isinstance(self.rule, ChainFinder) and info.base in _NORMALIZING:
            self.rule.note_softmax(frozenset({args[0].shape[-1], *_widths(node_of(args[0]))}), args[0].numel())
        if self.witness:
            self.witness.untiled(info, args, kwargs, result)
        return result

    def _in_place(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A change to all of a deferred tensor is one more link, and its views see it."""
        target, (_, name, overload) = args[0], info.name.split(".")
        pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
        old = node_of(target)
        if not (old and pure and info.writes == [0] and name.endswith("_")):
            return NotImplemented
        try:
            call = self._call(describe(pure), args, kwargs)
            require(target.is_contiguous() and target.nbytes == old.nbytes and not target.storage_offset())
            require((call.result.shape, call.result.dtype) == (target.shape, target.dtype))
            with self._in_tiles():
                target.contents.node = self._link(call)
        except CannotTile:
            return NotImplemented
        if self.witness:
            self.witness.untiled(info, args, kwargs, target)
        return target

    def _call(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        require(info.name.startswith("aten.") and (info.base in LINKS or info.base in ENDS))
        tensors = list(tensors_in((*args, *kwargs.values())))
        for tensor in tensors:
            require(tensor.contents.owner is self if isinstance(tensor, Deferred) else is_plain(tensor))
            require(tensor.numel() and not (tensor.is_complex() or tensor.is_neg()))
        require(any(tensor.device == self._device for tensor in tensors))
        require(kwargs.get("device") in (None, self._device) and not kwargs.get("pin_memory"))
        splits_products = bool(self.rule and self.rule.splits_products)
        return Call(info, args, kwargs, self._device, self._source_of, self._hold, splits_products)

    def _link(self, call: Call) -> Node:
        like = call.result
        require(call.info.base in LINKS and isinstance(like, Tensor) and like.dim() > 1 and like.is_contiguous())
        require(like.layout is torch.strided and like.numel() >= 2 * grain(self._device) * like.shape[-1])
        node = LINKS[call.info.base](call)
        sizes = [source.elements.nbytes for source in node.sources]
        require(node.depth <= _DEEPEST and sum(sizes) <= _MOST_SOURCES * max([node.nbytes, *sizes]))
        return node

    def _defer(self, call: Call) -> Deferred:
        contents = Contents(self, self._link(call), self._device)
        self._contents.add(contents)
        return Deferred.of(contents, call.result)

    def _end(self, call: Call) -> Any:
        operand = next((tensor for tensor in tensors_in(call.args) if node_of(tensor)), call.args[0])
        node = node_of(operand)
        tiles = self._tiles_of(node.height * node.width, node) if node else self._tiles_of(operand.numel())
        return ENDS[call.info.base](call, tiles)

    def _tiles_of(self, elements: int, node: Node | None = None) -> int:
        tiles = tiles_for(elements, node.height // node.least_rows if node and node.least_rows else None)
        if isinstance(self.rule, Rule):
            tiles = max(tiles, self.rule.tiles)
            if self.witness:  # Smaller batches will run the operators of the largest that was traced.
                self.rule.tiles = tiles
        return tiles

    def _source_of(self, tensor: Tensor) -> Source:
        if isinstance(self.rule, ChainFinder):
            self.rule.has_deferred = True
        if isinstance(tensor, Deferred):
            tensor = tensor.filled()
        storage = storage_of(tensor)
        for source in self.sources:
            if source.storage is storage and source.elements.dtype == tensor.dtype:
                return source
        source = Source(tensor)
        value = self._storages.find(storage)
        # Another library has this memory, and could change it unseen.
        if value is not None and (value.payload.exposed or not (value.nbytes or storage.resizable())):
            source.move_to_copy()
        self.sources.add(source)
        return source

    # Running tiles

    def _hold(self, tensors: Iterable[Tensor]) -> None:
        """Lock tensors that an operator has loaded, until the last tile. For a deferred one, lock its sources."""
        for tensor in tensors:
            if node := node_of(tensor):
                self._hold(source.elements for source in node.sources)
            elif not isinstance(tensor, Deferred) and (value := self._storages.find(storage_of(tensor))):
                value.locks += 1
                self.held.append(value)

    def _copy(self, sources: list[Source]) -> None:
        with self._in_tiles():
            for source in sources:
                source.move_to_copy()

    @contextmanager
    def _in_tiles(self) -> Iterator[None]:
        before, self.is_in_tiles = self.is_in_tiles, True
        held = len(self.held)
        try:
            with as_kernel():
                yield
        finally:
            self._storages.ledger.unlock(self.held[held:])
            del self.held[held:]
            self.is_in_tiles = before


def _ends_chain(call: Call) -> bool:
    return call.info.base not in LINKS or any(map(node_of, call.args))


def _outline(info: OperatorInfo, args: tuple[Any, ...], tensors: list[Tensor]) -> tuple[tuple[int, ...], Start]:
    """The result's shape, near enough to tell whether it matters and much faster than by the shape function."""
    if info.base in ("new_zeros", "slice_backward"):
        return tuple(args[1]), Start.OTHER
    if info.base in ("mm", "addmm", "matmul") and len(tensors) > 1:
        return (*tensors[-2].shape[:-1], tensors[-1].shape[-1]), Start.PRODUCT
    if info.base == "linear" and len(tensors) > 1:
        return (*tensors[0].shape[:-1], len(tensors[1])), Start.PRODUCT
    shape = tuple(max(tensors, key=Tensor.numel).shape) if tensors else ()
    return shape, Start.SOFTMAX if info.base in _SOFTMAX_LIKE else Start.OTHER


def _widths(last: Node | None) -> set[int]:
    """Of a chain's nodes. There are several where the logits are cut to a vocabulary."""
    todo = [last] if last else []
    widths, seen = set(), set(todo)
    while todo:
        widths.add((node := todo.pop()).width)
        bases = {rows.base for rows in node.operands if isinstance(rows.base, Node)} - seen
        seen |= bases
        todo += bases
    return widths
