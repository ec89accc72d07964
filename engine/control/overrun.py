"""What happens when an operator of a real pass does not fit, and nothing more can be evicted.

The job will be refused, but that one operator does not tell what budget would work. So the pass goes on with fake
tensors, noting what each operator needs, until the caller asks for the refusal.

Invariant: no fake result is written into a tensor that existed before, and the script never reads a fake value.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from ..compat.collectives import as_if_done
from ..compat.patching import replaced
from ..compat.tensors import storage_of
from ..profiling.attributes import Attributes
from ..profiling.shape_only import ShapeOnly
from ..profiling.update_size import working_set
from ..runtime.estimates import Estimate
from ..runtime.operators import OperatorInfo, is_plain, map_tensors, tensor_bytes, tensors_in
from ..runtime.runtime import Runtime
from ..runtime.tiling.rule import ChainFinder, Rule
from ..spec.budget import MIB, Budget
from ..spec.errors import BudgetTooSmall
from .limits import FIRST_CALLS, Limits
from .refusal import refusal
from .tensors import TensorRegistry
from .tiling import saving_by_products

# An operator's gradient reads what it read and made, and makes as much again.
_BACKWARD = 2
# What follows a result, such as a loss on logits, has two inputs of its size and an output.
_OPERANDS = 3
_COPIED_TO_SPARE = MIB
_READERS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__repr__", "__dlpack__", "__reduce_ex__")


class Way(Enum):
    """How the work that is under way can go on."""

    STOP = auto()
    BY_SHAPES = auto()  # its results can be thrown away
    FOR_REAL = auto()  # past the budget: it changes the model, and must not stop halfway


class Overrun:
    def __init__(self, runtime: Runtime, limits: Limits, tensors: TensorRegistry, budget: Budget) -> None:
        self._runtime, self._limits, self._tensors, self._budget = runtime, limits, tensors, budget
        self._undo: ExitStack | None = None
        self._stand_in = _Shapes(runtime, self._may_fake)
        self._has_faked = False

    @contextmanager
    def handling(
        self,
        way: Callable[[], Way],
        on_stop: Callable[[], None] = lambda: None,
        on_read: Callable[[], None] = lambda: None,
    ) -> Iterator[None]:
        """``on_stop`` must raise the refusal. ``on_read`` is called before Python reads a fake value, and may too."""
        self._way, self._on_stop, self._on_read = way, on_stop, on_read
        storages = self._runtime.storages
        before, storages.on_exhausted = storages.on_exhausted, self._on_exhausted
        try:
            yield
        finally:
            storages.on_exhausted = before
            self._end()

    @property
    def is_under_way(self) -> bool:
        return self._undo is not None

    @property
    def has_faked(self) -> bool:
        """Whether some results are fake, so that an error from now on may be no fault of the script."""
        return self._has_faked

    def _on_exhausted(self, nbytes: int) -> None:
        runtime, device = self._runtime, self._runtime.device
        # A GPU's allocator is capped a little below the budget.
        if not device.asynchronous and device.used_bytes() + nbytes <= self._limits.process.size:
            return
        if not self.is_under_way:
            self.begin(nbytes + sum(value.nbytes for value in runtime.storages.values() if value.locks))
        if self._way() is Way.STOP:
            self.expect(_OPERANDS * nbytes)
            self._on_stop()

    def begin(self, nbytes: int) -> None:
        """From now on the run will be refused. ``nbytes`` of tensors are known to be needed at once."""
        self.expect(nbytes)
        if self._undo is not None:
            return
        runtime, ledger, ceiling = self._runtime, self._runtime.ledger, self._limits.process.ceiling
        self._undo = undo = ExitStack()
        runtime.kernels.replace_by(self._stand_in)
        undo.callback(runtime.kernels.replace_by, None)
        if runtime.device.asynchronous:  # Untouched GPU memory counts too, so the work is real.
            undo.callback(setattr, ledger, "limit", ledger.limit)
            undo.callback(runtime.device.confine, ceiling, ceiling)
            runtime.device.confine(math.inf, math.inf)
            ledger.limit = 0

    def expect(self, nbytes: int) -> None:
        self._stand_in.most_bytes = max(self._stand_in.most_bytes, nbytes)

    def note_outputs(self, outputs: list[Tensor]) -> None:
        self._stand_in.output_bytes = max([self._stand_in.output_bytes, *map(tensor_bytes, outputs)])

    def refuse(
        self, before_backward: bool = False, after_backward: bool = False, least: Callable[[], int] = int
    ) -> BudgetTooSmall:
        """End it, and name a budget for all that was seen and is still to come, and no lower than ``least``."""
        limits, seen = self._limits, self._stand_in
        with self._runtime.interceptor.paused():
            if before_backward or not after_backward:  # A pass that was seen to its end may have run its loss in tiles.
                self.expect(_OPERANDS * seen.output_bytes)
            if self._found_chains() is None:  # What ran in tiles only to look for chains will run whole.
                self.expect(_OPERANDS * seen.tiled_bytes)
            seen.most_bytes *= _BACKWARD if before_backward else 1
            self.expect(update := self._tensors.update_bytes())
            self._runtime.device.trim(thorough=True)
            limits.measure_floor()
            minimum = max(limits.process.budget_for(seen.most_bytes + FIRST_CALLS, limits.reached()), least())
            floor, operator = round(limits.process.floor / MIB), round(seen.most_bytes / MIB)
            rest = math.ceil(minimum / MIB) - floor - operator
            cause = (
                f": the process takes {floor}MiB beside the tensors that can leave, one operator needs up to "
                f"{operator}MiB, and the rest of the work and a reserve take {rest}MiB"
            )
            advice = saving_by_products(self._found_chains(), self._runtime.interceptor.tiler)
            error = refusal(self._budget, limits.process, cause, minimum, seen.most_bytes - update, advice)
            has_fake_gradients = after_backward and self._has_faked
            self._end()
            for weight in self._tensors.parameters if has_fake_gradients else ():
                weight.grad = None
        return error

    def _end(self) -> None:
        """Bring the real kernels back, and the attributes that the model and its optimizers had."""
        if self._undo is not None:
            undo, self._undo, self._has_faked = self._undo, None, False
            self._stand_in = _Shapes(self._runtime, self._may_fake)
            undo.close()

    def _found_chains(self) -> Rule | None:
        rule = self._runtime.interceptor.tiler.rule
        return rule.found if isinstance(rule, ChainFinder) else rule

    def _may_fake(self) -> bool:
        if self._runtime.device.asynchronous or not (self._has_faked or self._way() is Way.BY_SHAPES):
            return False
        if not self._has_faked:
            assert self._undo is not None
            self._has_faked = True
            self._undo.callback(Attributes(self._tensors.objects()).restore)
            self._undo.enter_context(replaced(Tensor, {name: self._guard(getattr(Tensor, name)) for name in _READERS}))
        return True

    def _guard(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self._runtime.interceptor.busy and self._stand_in.is_fake(tensor):
                self._on_read()
            return read(tensor, *args, **kwargs)

        return guarded


class _Shapes:
    """Stands in for the kernels. Large results are zeros that take no memory, and small ones are computed."""

    def __init__(self, runtime: Runtime, may_fake: Callable[[], bool]) -> None:
        self._shapes, self._may_fake = ShapeOnly(runtime.ledger), may_fake
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._fake: WeakSet[UntypedStorage] = WeakSet()
        self._tiler = runtime.interceptor.tiler
        self.most_bytes = self.output_bytes = self.tiled_bytes = 0
        self._has_left_its_peers = False

    def is_fake(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and storage_of(tensor) in self._fake

    def result(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        if self._tiler.is_in_tiles:
            self.tiled_bytes = max([self.tiled_bytes, *map(tensor_bytes, tensors_in(args))])
        self.most_bytes = max(self.most_bytes, working_set(args, kwargs, estimate))
        if not self._may_fake():
            return NotImplemented
        given = list(tensors_in((args, tuple(kwargs.values()))))
        if info.name.startswith("c10d."):  # Another rank must never get a fake value. It waits until this one exits.
            self._has_left_its_peers |= any(map(self.is_fake, given))
            return as_if_done(info.func, args) if self._has_left_its_peers else NotImplemented
        written = [*info.written(args, kwargs), *tensors_in([args[i] for i in info.updated_statistics(args)])]
        older = [tensor for tensor in written if is_plain(tensor) and storage_of(tensor) not in self._made]
        spares = {id(t): t.clone() if t.nbytes < _COPIED_TO_SPARE else torch.empty_like(t) for t in older}
        args, kwargs = map_tensors((args, kwargs), lambda tensor: spares.get(id(tensor), tensor))
        result = self._shapes.result(info, args, kwargs, estimate)
        is_fake = result is not NotImplemented or any(map(self.is_fake, given))
        if result is NotImplemented:
            result = info.call(*args, **kwargs)
        originals = {id(spares[id(tensor)]): tensor for tensor in older}
        result = map_tensors(result, lambda tensor: originals.get(id(tensor), tensor))
        outputs = _storages(list(tensors_in(result)))
        self._made |= outputs - _storages(given)
        self._fake |= (outputs | _storages(written)) if is_fake else _storages(older)
        return result


def _storages(tensors: list[Tensor]) -> set[UntypedStorage]:
    return {storage_of(tensor) for tensor in tensors if is_plain(tensor)}
