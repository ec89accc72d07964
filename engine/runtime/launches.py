"""A kernel that is launched on tensors' addresses, as one operator that declares nothing.

Invariant: from the moment that a value joins a launch until its end, the value stays where it is and no copy of it is
in flight. Afterwards no recipe and no saved copy stands for bytes that the kernel has changed.
"""

import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Self

from torch import Tensor, UntypedStorage

from ..residency.graph import Value
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .loans import Holder, Loans
from .operators import Declared, describe
from .writes import UnseenWrites

LAUNCH = describe(Declared("tightfit::launch(Tensor[] tensors) -> ()", lambda tensors: None, may_write_unseen=True))
# How many addresses one kernel is assumed to take. This only decides when memory is given back.
_ADDRESSES_AT_ONCE = 8


class Address(int):
    """What ``data_ptr()`` returns. If it outlives its launch, the tensor stays where it is for as long as it lives."""

    holder: Holder

    @classmethod
    def held_by(cls, holder: Holder, address: int) -> Self:
        held = cls(address)
        held.holder = holder
        return held

    def __add__(self, offset: Any) -> Any:
        total = int(self) + offset
        return self.held_by(self.holder, total) if type(total) is int else total

    __radd__ = __add__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Launch:
    """Use it with the runtime paused. One that began with ``data_ptr()`` ends at the next operator."""

    def __init__(self, executor: Executor, loans: Loans) -> None:
        self._executor, self._loans = executor, loans
        self._storages, self._ledger = executor.storages, executor.ledger
        # Whether the code that has the addresses is known to be running, so that an operator is a part of its work.
        self.is_running: Callable[[], bool] = bool
        self._values: dict[Value, None] = {}
        self._writes = UnseenWrites(self._storages, executor.would_keep)
        self._arguments: list[UntypedStorage] = []  # They must not die before the trace has them.
        self.made: set[Value] = set()  # by its operators
        self._is_placed = self._has_operators = False
        self._holders: list[tuple[weakref.ref[Holder], Value]] = []
        self._were_held_together = False
        self._caller: FrameType | None = None
        self._taken_by_caller = 0

    @property
    def values(self) -> list[Value]:
        return [value for value in self._values if value.live]

    def take(self, tensors: Sequence[Tensor], is_planned: bool = True) -> None:
        """Add the kernel's arguments. Unless it ``is_planned``, they may be no kernel's, and no trace shows them."""
        values = self._executor.values_of(tensors)
        self._arguments += [value.payload.storage for value in values]
        if is_planned and not (self._is_placed or self._has_operators):
            self._is_placed = True
            self._executor.advance(LAUNCH.name, values)
        self._executor.check_not_updated(values)
        self._add(values, compares=is_planned)

    def hold_address(self, value: Value) -> Holder:
        self._were_held_together |= bool(self._holders and self._holders[-1][0]())
        self._holders.append((weakref.ref(holder := Holder()), value))
        return holder

    def is_over_for(self, caller: FrameType) -> bool:
        """Whether an address that is taken now is for another kernel. An optimizer may call no operator between two.

        In doubt it is not, which only takes memory.
        """
        if len(self._values) < _ADDRESSES_AT_ONCE or self.is_running():
            return False
        has_returned = caller is not self._caller and self._taken_by_caller > 1
        self._caller, self._taken_by_caller = caller, self._taken_by_caller * (caller is self._caller) + 1
        return (has_returned or self._were_held_together) and not any(holder() for holder, _ in self._holders)

    def include(self, read: Sequence[Value], written: Sequence[Value] = ()) -> None:
        """Add what the running code works on beside its arguments, such as its operators' inputs and outputs."""
        self._add(written, compares=False)
        self._add(read, compares=True)
        for value in written:
            self._executor.before_write(value)
            self._writes.assume(value)

    def before_operator(self) -> None:
        """A launch with operators inside is traced at both ends: where it needs its arguments, and where it writes."""
        if self._is_placed:
            self._report(())
        self._is_placed, self._has_operators = False, True

    def end(self, for_good: bool = False) -> None:
        """``for_good``: the addresses that are still held are being copied, so there is no telling when they go."""
        self._caller = None
        try:
            written = self._writes.finish()
            if self._has_operators:
                self._executor.advance(LAUNCH.name, self.values)
            if self._has_operators or self._is_placed:
                self._report([value for value in written if value.live])
            for reference, value in self._holders:
                if holder := reference():
                    self._loans.lend(value, None if for_good else holder)
        finally:
            self._storages.shed(list(self._values))
            self._ledger.unlock(self._values)
            self._arguments.clear()

    def _add(self, values: Sequence[Value], compares: bool) -> None:
        for value in values:
            if value in self._values or not value.live:
                continue
            if self._may_stay_absent(value):
                recent = [*list(self._values)[-_ADDRESSES_AT_ONCE:], value]
                self._storages.shed(recent)
                self._ledger.evict(self._storages.shortfall(sum(v.nbytes for v in recent if not v.resident)))
                value.locks += 1
                value.payload.slot.keep_address()
                self._values[value] = self._writes.written[value] = None
                continue
            if value.dropped:  # Its replay may read what an earlier kernel of this launch has changed.
                self._writes.check()
            self._ledger.acquire([value])
            self._values[value] = None
            (self._executor.before_unseen_write if compares else self._executor.before_write)(value)
            self._writes.expect(value, compares)

    def _may_stay_absent(self, value: Value) -> bool:
        """In a mapped file its address is good as it is, and most callers of ``data_ptr()`` only compare addresses."""
        is_mapped = not value.resident and value.payload.slot and value.payload.slot.addressable
        return bool(is_mapped) and not (
            self.is_running() or self._executor.runs_a_pass or value.recipe or value.consumers
        )

    def _report(self, written: Sequence[Value]) -> None:
        event = Event(LAUNCH, (), {}, self.values, written=written, estimate=Estimate(0, 0))
        self._executor.on_launch(event)
