"""Defer the operators of a chain, and compute it whole only where something needs that.

Executors see none of the deferred calls. They see each sweep as one operator, and treat it as any other.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from ...compat.dispatch_hooks import DispatchHook
from ...compat.row_operators import CAST
from ...compat.tensors import storage_of
from ...compat.wrappers import as_kernel, call_composite, is_composite, storing_leaf
from ..operators import OperatorInfo, describe, is_plain, map_tensors, tensors_in
from ..storages import Storages
from .calls import Call, CannotTile, require
from .chains import Node, grain
from .deferred import Contents, Deferred, Source, deferred_in, node_of
from .ends import ENDS
from .filling import Filler
from .links import BLANKS, LINKS, link_of
from .others import is_view, reads_only_shape, run_on_shape, run_whole, view
from .outline import NORMALIZING, SOFTMAX_LIKE, Kind, Outline, innermost, outline_of
from .rule import ChainFinder, Rule
from .timing import is_due, is_exit, may_wait_with

# A chain that grows from layer to layer would be computed again and again, with all of its sources resident.
_DEEPEST, _MOST_SOURCES = 32, 3
# In inference mode these arrive before they have called the operators that they consist of.
_COMPOSITES = {"linear", "matmul", "to", "contiguous", "reshape", "flatten"}
_COMPOSITE_CONVOLUTIONS = {f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)}
_ONLY_EXTEND = {"cat", "copy", "new_empty_strided", "native_layer_norm", "native_layer_norm_backward"}
_STARTS = {*LINKS, *SOFTMAX_LIKE, *_COMPOSITES} - _ONLY_EXTEND


class Witness(Protocol):
    """Is told what would have run, had nothing been deferred."""

    def untiled(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None: ...

    def filled(self, contents: Contents) -> None: ...

    def held(self, source: Source) -> None: ...


class Tiler:
    def __init__(self, storages: Storages, hook: DispatchHook) -> None:
        self._storages, self._hook, self._device = storages, hook, storages.device.torch_device
        self.rule: Rule | ChainFinder | None = None
        self.is_on = False  # whether operators on real tensors have to be shown to it
        self.witness: Witness | None = None
        self.sources: WeakSet[Source] = WeakSet()
        self.is_in_tiles = False  # whether the operators that run now stand for others
        self.unsplit_bytes = 0  # of the largest tensor that would never exist, were products split
        self.patient_leaves: Collection[int] = ()  # the ids of those whose ``.grad`` may be deferred for a moment
        self._is_suspended = False
        self._filler = Filler(hook, self._device)

    # What the runtime calls

    def follow(self, rule: Rule | ChainFinder | None) -> None:
        """Start chains by this rule from now on. Those that were kept from before are still watched."""
        self.rule, self.witness = rule, None
        self.is_on = rule is not None or bool(self.sources)

    def intercept(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For an operator on real tensors: its result if it starts a chain, else NotImplemented."""
        if self.is_in_tiles:
            if not (info.name.startswith("aten.") and is_composite(info.func)):
                return NotImplemented
            with self._hook.reentered():
                return call_composite(info.func, args, kwargs)
        if info.writes or info.statistics:
            if self.sources:
                with self._hook.reentered():
                    for tensor in (*info.written(args, kwargs), *(args[i] for i in info.updated_statistics(args))):
                        self.before_write(tensor)
            return NotImplemented
        if self.rule is None or self._is_suspended:
            return NotImplemented
        outline = self._start(info, args, kwargs) if info.base in _STARTS else None
        if not (outline or (info.base in _COMPOSITE_CONVOLUTIONS and self.rule.splits_products)):
            return NotImplemented
        with self._hook.reentered():
            if outline is None or is_composite(info.func):
                return call_composite(info.func, args, kwargs)
            result = self._tiled(info, args, kwargs, self.rule.dim_of(outline))
        if result is not NotImplemented and (self.witness or isinstance(self.rule, ChainFinder)):
            self.rule.note_start(outline)
        return result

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
        first, result = node_of(args[0]) if args else None, NotImplemented
        if first and reads_only_shape(info, args[0]):
            if info.base in BLANKS and prod(args[1]) == args[0].numel() and not first.is_exit and self._may_defer():
                result = self._tiled(info, args, kwargs, -1)
            return run_on_shape(info, args, kwargs) if result is NotImplemented else result
        if first and is_view(info):
            if (leaf := storing_leaf()) is None or (first.is_exit and id(leaf) in self.patient_leaves):
                result = view(info, args, kwargs)
        elif self._may_defer() and (pending := self._pending_after_exits(info, args, kwargs)):
            largest = max(pending, key=Tensor.numel)
            dim = innermost(largest, node.inner) if (node := node_of(largest)) else -1
            result = (self._in_place if info.writes else self._tiled)(info, args, kwargs, dim)
        return run_whole(info, args, kwargs) if result is NotImplemented else result

    def fill(self, contents: Contents) -> None:
        assert contents.node is not None
        if isinstance(self.rule, ChainFinder) and not contents.node.has_softmax:
            self.rule.note_needed_whole(contents.node)
        self._fill([contents])

    # Starting and extending a chain

    def _may_defer(self) -> bool:
        return self.rule is not None and not self._is_suspended and self._hook.is_on() and storing_leaf() is None

    def _start(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline | None:
        """The operator's outline, if it is to start a chain."""
        rule, outline = self.rule, outline_of(info, args, kwargs)
        assert rule is not None
        if not (outline and len(outline.shape) > 1 and rule.starts(outline, info.base)) or storing_leaf() is not None:
            return None
        if outline.kind is Kind.OTHER:
            tensors = filter(is_plain, tensors_in(args))
            return None if any(self._lasts(tensor) for tensor in tensors if tensor.shape == outline.shape) else outline
        if outline.kind is Kind.SOFTMAX or rule.splits_products:
            return outline
        if rule.is_too_large(outline):
            self.unsplit_bytes = max(self.unsplit_bytes, outline.need // 2)
        return None

    def _lasts(self, tensor: Tensor) -> bool:
        """Whether it outlives the pass, as weights, optimizer state and data do. So may what is computed from it."""
        value, ledger = self._storages.find(storage_of(tensor)), self._storages.ledger
        return value is None or not value.nbytes or value.queue is ledger.persistent or value.queue is ledger.streamed

    def _pending_after_exits(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Deferred]:
        """The arguments that are not computed yet. Exits are filled first, unless the result can wait with them."""
        pending = [tensor for tensor in deferred_in(args, kwargs) if node_of(tensor)]
        exits = [tensor for tensor in pending if is_exit(tensor)]
        starts_anew = exits and info.base in ("mm", "addmm") and self._start(info, args, kwargs)
        if exits and (starts_anew or not may_wait_with(exits, info, args)):
            for tensor in exits:
                tensor.filled()
        return [tensor for tensor in pending if node_of(tensor)]

    def _tiled(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Any:
        try:
            call = self._call(info, args, kwargs, dim)
            with self._in_tiles():
                made = ENDS[info.base](call) if info.base in ENDS else self._link(call)
                result = self._results(call, made)
        except CannotTile:
            return NotImplemented
        if isinstance(self.rule, ChainFinder) and info.base in NORMALIZING:
            operand, dim = args[0], call.only_dim(args[0])
            chain = node.graph() if (node := node_of(operand)) else []
            self.rule.note_softmax(operand.shape[dim], dim != -1, chain, operand.numel())
        if self.witness:
            self.witness.untiled(info, args, kwargs, result)
        return result

    def _in_place(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Any:
        """A change to all of a deferred tensor is one more link, and its views see it."""
        target, (_, name, overload) = args[0], info.name.split(".")
        pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
        old = node_of(target)
        if not (old and pure and info.writes == [0] and name.endswith("_")):
            return NotImplemented
        try:
            call = self._call(describe(pure), args, kwargs, dim)
            like = call.result
            require(isinstance(like, Tensor) and target.nbytes == old.like.nbytes and not target.storage_offset())
            require((like.shape, like.stride(), like.dtype) == (target.shape, target.stride(), target.dtype))
            with self._in_tiles():
                node = self._link(call)
            assert isinstance(node, Node)
        except CannotTile:
            return NotImplemented
        target.contents.node, target.contents.sources = node, call.sources
        if self.witness:
            self.witness.untiled(info, args, kwargs, target)
        if is_due(call, node):
            self._fill([target.contents])
        return target

    def _call(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Call:
        may_round = bool(self.rule and self.rule.splits_products)
        call = Call(info, args, kwargs, self._device, self._source_of, self._compute_now, may_round, dim)
        require(info.name.startswith("aten.") and (info.base in ENDS or link_of(call)))
        tensors = list(tensors_in((*args, *kwargs.values())))
        for tensor in tensors:
            require(tensor.contents.owner is self if isinstance(tensor, Deferred) else is_plain(tensor))
            require(tensor.numel() and not (tensor.is_complex() or tensor.is_neg()))
        require(any(tensor.device == self._device for tensor in tensors))
        require(kwargs.get("device") in (None, self._device) and not kwargs.get("pin_memory"))
        return call

    def _link(self, call: Call) -> Node | tuple[Node | None, ...]:
        link, likes = link_of(call), list(tensors_in(call.result))
        require(all(like.layout is torch.strided and like.numel() and not like.is_complex() for like in likes))
        if link is None:
            raise CannotTile
        made = link(call)
        sizes = [source.elements.nbytes for source in call.sources]
        for node in filter(None, made if isinstance(made, tuple) else [made]):
            node.event = node.event or call.event
            node.is_exit |= any(base.is_exit for base in node.bases)
            require(node.height >= 2 * grain(self._device) and node.depth <= _DEEPEST)
            require(node.is_exit or sum(sizes) <= _MOST_SOURCES * max([node.largest, *sizes]))
        return made

    def _results(self, call: Call, made: Any) -> Any:
        """A deferred tensor for each node, or a real one if it is due."""
        nodes = [node for node in (made if isinstance(made, tuple) else [made]) if isinstance(node, Node)]
        due = [node for node in nodes if is_due(call, node)]
        # With no chain to share, each result is computed by itself, from the operands that it needs.
        groups = [due] if any(node.bases for node in due) else [[node] for node in reversed(due)]
        real = {n: t for group in groups if group for n, t in zip(group, self._compute_now(call, group), strict=True)}

        def result(node: Node) -> Tensor:
            if node in real:
                return real[node]
            # A sum that is cast may be a transposed view of its node.
            return Deferred.of(self._contents(call, node), call.result if call.info.base == CAST else node.like)

        return map_tensors(made, result, Node)

    def _contents(self, call: Call, node: Node) -> Contents:
        node.event = node.event or call.event
        contents = Contents(self, node, call.sources, self._device)
        self._filler.pending.add(contents)
        return contents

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
        if self.witness:
            self.witness.held(source)
        return source

    # Running tiles

    def _compute_now(self, call: Call, nodes: Sequence[Node]) -> list[Tensor]:
        wanted = [self._contents(call, node) for node in nodes]
        self._fill(wanted, may_overwrite=False)
        return [contents.elements for contents in wanted if contents.elements is not None]

    def _fill(self, wanted: list[Contents], may_overwrite: bool = True) -> None:
        with self._in_tiles():
            filled = self._filler.fill(wanted, self.rule, may_overwrite)
        if self.witness:
            for contents in filled:
                self.witness.filled(contents)

    def _copy(self, sources: list[Source]) -> None:
        with self._in_tiles():
            for source in sources:
                source.move_to_copy()

    @contextmanager
    def _in_tiles(self) -> Iterator[None]:
        before, self.is_in_tiles = self.is_in_tiles, True
        try:
            with as_kernel():
                yield
        finally:
            self.is_in_tiles = before
