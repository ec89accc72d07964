"""What follows when an operator of a script's own does not fit, and nothing more can leave the device.

That one operator does not tell what budget would work. So the work goes on by shapes alone, noting what each operator
needs, until its owner asks for the refusal.

Invariant: nothing that was there before is written by shapes, and the script never reads a made-up value.
"""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from ..compat.patching import replaced
from ..compat.tensors import storage_of
from ..profiling.attributes import Attributes
from ..profiling.shape_only import ShapeOnly
from ..profiling.update_size import working_set
from ..runtime.estimates import Estimate
from ..runtime.operators import OperatorInfo, is_plain, map_tensors, tensor_bytes, tensors_in
from ..runtime.rows.rule import ChainFinder
from ..runtime.runtime import Runtime
from ..spec.budget import MIB, Budget, format_bytes
from ..spec.errors import BudgetTooSmall
from .enforcer import BudgetEnforcer
from .roster import Roster
from .splitting import on_products

# A kernel's first call takes more than its later ones.
_FIRST_CALLS = 32 * MIB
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
    def __init__(
        self,
        runtime: Runtime,
        enforcer: BudgetEnforcer,
        roster: Roster,
        budget: Budget,
        way: Callable[[], Way],
        on_stop: Callable[[], None],
        on_read: Callable[[], None],
    ) -> None:
        """``on_stop`` must raise the refusal. So must ``on_read``, unless the model reads, and only to steer."""
        self._runtime, self._enforcer, self._roster, self._budget = runtime, enforcer, roster, budget
        self._way, self._on_stop, self._on_read = way, on_stop, on_read
        self._undo: ExitStack | None = None
        self._stand_in = _Shapes(runtime, self._may_pretend)
        self._has_pretended = False

    @property
    def is_under_way(self) -> bool:
        return self._undo is not None

    @property
    def has_pretended(self) -> bool:
        """Whether some results are made up, so that an error from now on may be no fault of the script."""
        return self._has_pretended

    def on_exhausted(self, nbytes: int) -> None:
        runtime, device = self._runtime, self._runtime.device
        # A GPU's allocator is capped a little below the budget.
        if not device.asynchronous and device.used_bytes() + nbytes <= self._enforcer.process_budget.size:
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
        runtime, ledger, ceiling = self._runtime, self._runtime.ledger, self._enforcer.process_budget.ceiling
        self._undo = undo = ExitStack()
        runtime.kernels.replace_by(self._stand_in)
        undo.callback(runtime.kernels.replace_by, None)
        if runtime.device.asynchronous:  # It has no memory that is free until it is written, so the work is real.
            undo.callback(setattr, ledger, "limit", ledger.limit)
            undo.callback(runtime.device.confine, ceiling, ceiling)
            runtime.device.confine(math.inf, math.inf)
            ledger.limit = 0

    def expect(self, nbytes: int) -> None:
        self._stand_in.most_bytes = max(self._stand_in.most_bytes, nbytes)

    def note_outputs(self, outputs: list[Tensor]) -> None:
        self._stand_in.output_bytes = max([self._stand_in.output_bytes, *map(tensor_bytes, outputs)])

    def expect_loss(self) -> None:
        """For a pass that has not been seen to its end. One that has may have run its loss in pieces."""
        self.expect(_OPERANDS * self._stand_in.output_bytes)

    def expect_backward(self) -> None:
        self._stand_in.most_bytes *= _BACKWARD

    def measure(self) -> int:
        """A budget for all that was seen and expected. Call with the runtime paused, and before ``end``."""
        enforcer = self._enforcer
        self._runtime.device.trim(thorough=True)
        enforcer.measure_floor()
        return enforcer.process_budget.budget_for(self._stand_in.most_bytes + _FIRST_CALLS, enforcer.reached())

    def refusal(self, minimum: int) -> BudgetTooSmall:
        size = format_bytes(self._enforcer.process_budget.size)
        given = f"auto ({size} is free)" if self._budget == Budget() else str(self._budget)
        floor, operator = round(self._enforcer.process_budget.floor / MIB), round(self._stand_in.most_bytes / MIB)
        return BudgetTooSmall(
            f"budget={given} is too small: the process takes {floor}MiB beside the tensors that can leave, one "
            f"operator needs up to {operator}MiB, and the rest of the work and a reserve take "
            f"{math.ceil(minimum / MIB) - floor - operator}MiB. "
            f"Rerun with budget={format_bytes(minimum, round_up=True)}, or lower batch_size.{self._on_products()}",
            minimum,
        )

    def end(self) -> None:
        """Bring the real kernels back, and the attributes that the model and its optimizers had."""
        if self._undo is not None:
            undo, self._undo, self._has_pretended = self._undo, None, False
            self._stand_in = _Shapes(self._runtime, self._may_pretend)
            undo.close()

    def _on_products(self) -> str:
        rule = self._runtime.interceptor.rows.rule
        found = rule.found if isinstance(rule, ChainFinder) else rule
        if found is None or found.splits_products:
            return ""
        return on_products(f"which saves up to {format_bytes(4 * found.elements)}")

    def _may_pretend(self) -> bool:
        if self._runtime.device.asynchronous or not (self._has_pretended or self._way() is Way.BY_SHAPES):
            return False
        if not self._has_pretended:
            assert self._undo is not None
            self._has_pretended = True
            self._undo.callback(Attributes(self._roster.objects()).restore)
            self._undo.enter_context(replaced(Tensor, {name: self._guard(getattr(Tensor, name)) for name in _READERS}))
        return True

    def _guard(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self._runtime.interceptor.busy and self._stand_in.is_made_up(tensor):
                self._on_read()
            return read(tensor, *args, **kwargs)

        return guarded


class _Shapes:
    """Stands in for the kernels. Large results are zeros that take no memory, and small ones are computed."""

    def __init__(self, runtime: Runtime, may_pretend: Callable[[], bool]) -> None:
        self._shapes, self._may_pretend = ShapeOnly(runtime.ledger), may_pretend
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._made_up: WeakSet[UntypedStorage] = WeakSet()
        self._rows = runtime.interceptor.rows
        self.most_bytes = self.output_bytes = 0

    def is_made_up(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and storage_of(tensor) in self._made_up

    def result(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        # Between the pieces of a row-wise chain, its ends stay, and a few pieces wait for their next use.
        held = sum(value.nbytes for value in set(self._rows.held))
        between = held and held + (1 + _OPERANDS) * estimate.nbytes
        self.most_bytes = max(self.most_bytes, working_set(args, kwargs, estimate), between)
        if not self._may_pretend():
            return NotImplemented
        given = list(tensors_in((args, tuple(kwargs.values()))))
        written = [*info.written(args, kwargs), *tensors_in([args[i] for i in info.updated_statistics(args)])]
        older = [tensor for tensor in written if is_plain(tensor) and storage_of(tensor) not in self._made]
        spares = {id(t): t.clone() if t.nbytes < _COPIED_TO_SPARE else torch.empty_like(t) for t in older}
        args, kwargs = map_tensors((args, kwargs), lambda tensor: spares.get(id(tensor), tensor))
        result = self._shapes.result(info, args, kwargs, estimate)
        is_made_up = result is not NotImplemented or any(map(self.is_made_up, given))
        if result is NotImplemented:
            result = info.call(*args, **kwargs)
        originals = {id(spares[id(tensor)]): tensor for tensor in older}
        result = map_tensors(result, lambda tensor: originals.get(id(tensor), tensor))
        outputs = _storages(list(tensors_in(result)))
        self._made |= outputs - _storages(given)
        self._made_up |= (outputs | _storages(written)) if is_made_up else _storages(older)
        return result


def _storages(tensors: list[Tensor]) -> set[UntypedStorage]:
    return {storage_of(tensor) for tensor in tensors if is_plain(tensor)}
