"""Map the ledger's values to real storages, and move or free their bytes as the ledger decides."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, bar_access, swap
from ..compat.tensors import inner_tensors, is_wrapper, storage_of
from ..memory.device import Device, Movable
from ..memory.tier import Slot, Tier, copy_slot, free, refill
from ..residency.graph import Recipe, Value
from ..residency.ledger import Ledger, Queue
from ..residency.trace import PIECE, SMALLEST_MOVED
from ..spec.errors import Unsupported
from ..spec.spelling import setting, strategies


class Reference(weakref.ref[UntypedStorage]):
    __slots__ = ("key", "nbytes", "value")
    key: int
    nbytes: int
    value: Value | None  # None while the storage is only counted


class Holding:
    """Where a value's bytes are. A live storage is referred to weakly, so that we notice when it is freed."""

    __slots__ = ("exposed", "is_outsider", "reference", "slot", "strong")

    def __init__(self) -> None:
        self.reference: Reference | None = None
        self.strong: UntypedStorage | None = None
        self.slot: Slot | None = None
        self.exposed = False  # something outside PyTorch may write to it at any time
        self.is_outsider = False  # no operator was seen to make it, and it is none of the model's

    @property
    def storage(self) -> UntypedStorage | None:
        return self.reference() if self.strong is None and self.reference is not None else self.strong


class Storages:
    """The ledger's backend. Storages on other devices are followed too, as values of no size."""

    copies_replays = not CAN_SWAP

    def __init__(self, device: Device, tier: Tier) -> None:
        self.device, self.tier = device, tier
        self.ledger = Ledger(self)
        self.on_death: Callable[[Value], None] | None = None
        self.on_exhausted: Callable[[int], None] | None = None
        self.updated: dict[Value, str] = {}  # weights that this pass has already stepped, with their names
        self.locked_for_next: list[Value] = []  # resident until the next operator has run
        self.has_met_other_layouts = False  # sparse or nested ones, which have no one storage
        self.times_replays, self.replay_seconds = False, 0.0
        self._bars_absent = True
        self._where = device.torch_device
        self.known: dict[int, Reference] = {}  # by the storage's id
        self.counted: list[Reference] = []  # storages whose bytes are counted, but that have no value yet
        # Weak references to freed storages. Their callback can fire while the ledger is half-way through a change, so
        # they wait here for ``collect``.
        self.dead: list[Reference] = []
        device.allow_compaction(self._movable)

    def find(self, storage: UntypedStorage) -> Value | None:
        reference = self.known.get(id(storage))
        if reference is None or reference() is not storage:
            return None
        return reference.value or self._track(reference, storage)

    def enter(self, storage: UntypedStorage, queue: Queue | None, is_counted: bool = True) -> Value:
        return self._add(self._refer(storage, is_counted), storage, queue)

    def count(self, tensor: Tensor) -> bool:
        """Count an operator's output if its storage is new, and say so. It gets a value when one is asked for."""
        storage = storage_of(tensor)
        if (reference := self.known.get(id(storage))) is not None and reference() is storage:
            return False
        self.counted.append(reference := self._refer(storage, is_counted=True))
        self.ledger.resident_bytes += reference.nbytes
        self.ledger.peak_bytes = max(self.ledger.peak_bytes, self.ledger.resident_bytes)
        return True

    def is_ready(self, tensor: Tensor, is_written: bool) -> bool:
        """Whether an operator can use it with nothing to load, to refuse, or to note for a replay or a saved copy.

        Call ``collect`` first.
        """
        try:
            reference = self.known.get(id(storage_of(tensor)))
        except (NotImplementedError, RuntimeError, TypeError):  # sparse, or another layout with no one storage
            return False
        return reference is not None and (reference.value is None or self.is_usable(reference.value, is_written))

    def is_usable(self, value: Value, is_written: bool) -> bool:
        """``is_ready`` for a storage that has a value. It notes the use."""
        if not value.resident or value.pending or value in self.updated:
            return False
        if is_written and (value.saved or value.recipe or value.consumers):
            return False
        self.ledger.touch(value)
        return True

    def value_of(self, tensor: Tensor, queue: Queue | None = None) -> Value:
        """The value of one of the job's own tensors, which counts in full from now on."""
        if is_wrapper(tensor):  # Its largest part stands for it.
            tensor = max(inner_tensors(tensor), key=lambda part: part.nbytes, default=tensor)
        storage = storage_of(tensor)
        value = self.find(storage) or self.enter(storage, queue)
        if not value.nbytes:
            self.remeasure(value)
        return value

    def value_of_argument(self, tensor: Tensor) -> Value:
        value = self.known[id(storage_of(tensor))].value
        assert value is not None, "an operator's arguments are found before it runs"
        return value

    def remeasure(self, value: Value) -> int:
        """After an operator that may have resized the storage. Returns how much it grew."""
        storage, before = value.payload.storage, value.nbytes
        if storage is not None and storage.device == self._where:
            self.ledger.resize(value, storage.nbytes())
        return max(value.nbytes - before, 0)

    def values(self) -> list[Value]:
        self.before_eviction()
        return [reference.value for reference in self.known.values() if reference.value]

    def collect(self) -> None:
        """Tell the ledger of the storages that were freed since the last call."""
        while self.dead:
            reference = self.dead.pop()
            if self.known.get(reference.key) is reference:
                del self.known[reference.key]
            if (value := reference.value) is None:
                self.ledger.resident_bytes -= reference.nbytes
                continue
            value.payload.reference = None
            if self.on_death:
                self.on_death(value)
            self.ledger.release(value)

    def end_pass(self) -> None:
        self.counted[:] = [reference for reference in self.counted if not reference.value and reference() is not None]
        self.ledger.end_pass()
        if moved := self.tier.end_pass(value.payload.slot for value in self._slotted() if not value.to_disk):
            for value in self._slotted():
                value.payload.slot = moved.get(value.payload.slot, value.payload.slot)

    def assign(self, value: Value, to_disk: bool) -> None:
        """Between passes, choose the tier for a value's copy. One that is in the other moves, if there is room."""
        value.to_disk, old = to_disk, value.payload.slot
        if old is None or old.is_on_disk == to_disk or not (to_disk or self.tier.ram_has_room(value.nbytes)):
            return
        self.ledger.spill(value)
        if value.resident or value.locks or value.payload.exposed or (storage := value.payload.storage) is None:
            return
        new = self.tier.allocate(value.nbytes, to_disk)
        self.device.synchronize()
        copy_slot(old, new)
        if old.addressable:
            new.vacate(storage)
            self._unbar(storage)
        value.payload.slot = new
        old.release()

    def settle(self, value: Value, queue: Queue | None) -> None:
        """Put a value in an eviction queue, unless it is too small to move, pinned, or not ours to free."""
        storage, holding = value.payload.storage, value.payload
        holding.is_outsider = False
        can_leave = value.nbytes >= SMALLEST_MOVED and not holding.exposed and storage is not None
        self.ledger.requeue(value, queue if can_leave and (holding.slot or storage.resizable()) else None)

    def pin(self, value: Value) -> None:
        """Never evict it, and let no replay read it: code outside PyTorch may use its memory from now on."""
        value.payload.exposed = True
        self.ledger.requeue(value, None)

    def stop_barring(self) -> None:
        """Let C++ look at an absent storage's null pointer, as DDP does to tell whether two tensors share memory."""
        if self._bars_absent:
            self._bars_absent = False
            for reference in list(self.known.values()):
                self._unbar(reference())

    def _unbar(self, storage: UntypedStorage | None) -> None:
        if storage is not None and not self._bars_absent:
            bar_access(storage, None)

    def shed(self, values: Sequence[Value]) -> None:
        """Free the pages that absent storages faulted in when read by address, since the ledger does not count them."""
        for value in values:
            if not value.resident and value.payload.slot:
                value.payload.slot.shed()

    def finish_copies(self, values: Sequence[Value]) -> None:
        """Before a kernel that may write to them: a download that was started ahead may still be reading."""
        for value in values:
            if value.payload.slot:
                value.payload.slot.finish_copies()

    def lock_for_next(self, value: Value) -> None:
        """Make a value resident, and keep it so until the next operator has run."""
        self.ledger.acquire([value])
        self.finish_copies([value])
        self.locked_for_next.append(value)

    def unlock_after_operator(self) -> None:
        self.shed(self.locked_for_next)
        self.ledger.unlock(self.locked_for_next)
        self.locked_for_next.clear()

    def reclaim(self, value: Value) -> None:
        """Move a locked value out of the spill file into ordinary memory, and free its slot."""
        holding = value.payload
        if holding.slot is not None and not (holding.exposed and holding.slot.addressable):  # Its address is in use.
            if holding.slot.addressable or not (holding.exposed or holding.storage.resizable()):
                self.ledger.make_room(0, value.nbytes)
                swap(holding.storage, holding.storage.clone())
            self._release_slot(holding)
            value.saved = False

    def blank(self, like: Tensor) -> Tensor:
        """A tensor of zeros that starts out on the slow tier."""
        if self.device.asynchronous:  # A GPU's memory is taken even while it is untouched.
            self.ledger.make_room(0, like.nbytes + PIECE)
        tensor = torch.empty_like(like, requires_grad=False)
        storage, peak = storage_of(tensor), self.ledger.peak_bytes
        value = self.enter(storage, self.ledger.streamed)
        if value.queue is None:
            return tensor.zero_()
        self._slot_to_write(value).write_zeros()
        value.saved = True
        self.ledger.spill(value)
        self.ledger.peak_bytes = peak  # Its memory was never touched.
        return tensor

    # The ledger's backend

    def before_eviction(self) -> None:
        for reference in self.counted:
            if reference.value is None and (storage := reference()) is not None:
                self._track(reference, storage)
        self.counted.clear()

    def shortfall(self, nbytes: int) -> int:
        return self.device.shortfall(nbytes, self.ledger.resident_bytes)

    def spill_room(self) -> float:
        return self.tier.room_bytes

    def exhausted(self, nbytes: int) -> None:
        if self.on_exhausted:
            self.on_exhausted(nbytes)

    def save(self, value: Value) -> None:
        if (storage := value.payload.storage) is not None:
            self._slot_to_write(value).write_behind(storage)

    def spill(self, value: Value) -> None:
        if (storage := value.payload.storage) is None:
            return
        if not value.saved:
            self._slot_to_write(value).write(storage)
        value.payload.slot.vacate(storage)
        self._unbar(storage)

    def fetch(self, value: Value) -> None:
        if (storage := value.payload.storage) is not None:
            value.payload.slot.fetch(storage)

    def yet_to_take(self, value: Value) -> int:
        return 0 if value.payload.slot.allocates_at_fetch else value.nbytes

    def wait(self, value: Value) -> None:
        value.payload.slot.wait(value.payload.storage)

    def drop(self, value: Value) -> None:
        if not value.live:
            value.payload.strong = None
        elif (storage := value.payload.storage) is not None:
            free(storage)
            self._unbar(storage)
        self._release_slot(value.payload)

    def replay(self, recipe: Recipe, missing: Sequence[Value], consumed: Sequence[Value]) -> None:
        storages: list[Any] = [value.payload.storage for value in recipe.inputs]
        for place in recipe.overwrites.values():
            if recipe.inputs[place] not in consumed or recipe.inputs[place].payload.slot:
                storages[place] = storages[place].clone()
        # A storage that the operator overwrites whole is not among its inputs.
        for place, value in zip(recipe.call.written, recipe.outputs[len(recipe.call.made) :], strict=True):
            if place >= len(storages):
                storages.append(UntypedStorage(value.nbytes, device=self._where))
        if self.times_replays:
            outputs, seconds = self.device.timed(lambda: recipe.call.run(storages))
            self.replay_seconds += seconds
        else:
            outputs = recipe.call.run(storages)
        for value, fresh in zip(recipe.outputs, outputs, strict=True):
            if value in missing:
                self._fill(value, fresh, recipe)

    def copy(self, value: Value, into: Value) -> None:
        into.payload = Holding()
        into.payload.strong = value.payload.storage.clone()

    def hold(self, value: Value, held: bool) -> None:
        value.payload.strong = value.payload.storage if held else None

    def forget(self, value: Value) -> None:
        if (holding := value.payload) is not None:
            holding.strong = None
            if holding.slot is not None:
                self._release_slot(holding)

    def _movable(self) -> Iterator[Movable]:
        """The storages that compaction may move: any that could be evicted can change its address too."""
        for reference in self.known.values():
            if (storage := reference()) is None or not storage.resizable():
                continue
            if (value := reference.value) is None:
                if reference.nbytes >= SMALLEST_MOVED:
                    yield Movable(storage, None)
            elif value.resident and value.queue is not None and not value.locks:
                yield Movable(storage, value.payload.slot)

    def _slotted(self) -> Iterator[Value]:
        values = (reference.value for reference in self.known.values())
        return (value for value in values if value and value.payload.slot)

    def _refer(self, storage: UntypedStorage, is_counted: bool) -> Reference:
        # No call comes between making it and filling it in, so Ctrl-C cannot leave half of one.
        key, nbytes = id(storage), storage.nbytes() if is_counted and storage.device == self._where else 0
        reference = self.known[key] = Reference(storage, self.dead.append)
        reference.key, reference.nbytes, reference.value = key, nbytes, None
        return reference

    def _track(self, reference: Reference, storage: UntypedStorage) -> Value:
        self.ledger.resident_bytes -= reference.nbytes
        return self._add(reference, storage, self.ledger.transient)

    def _add(self, reference: Reference, storage: UntypedStorage, queue: Queue | None) -> Value:
        value = reference.value = Value(reference.nbytes, Holding())
        value.payload.reference = reference
        self.ledger.add(value, queue if value.nbytes >= SMALLEST_MOVED and storage.resizable() else None)
        return value

    def _fill(self, value: Value, fresh: UntypedStorage, recipe: Recipe) -> None:
        if fresh.nbytes() != value.nbytes and fresh.device == self._where:
            raise Unsupported(
                f"{recipe.call.info.name} gave another size when it was run again, so recomputing it is not exact. "
                f"Use {strategies('region')}, or {strategies('offload')} with "
                f"{setting('strategy.checkpoint_activation', False)}."
            )
        if not value.live:
            value.payload = value.payload or Holding()
            value.payload.strong = fresh
        elif (storage := value.payload.storage) is not None:
            refill(storage, fresh)

    def _slot_to_write(self, value: Value) -> Slot:
        slot: Slot | None = value.payload.slot
        if slot is None or (slot.is_inherited and not slot.addressable):
            slot = value.payload.slot = self.tier.allocate(value.nbytes, value.to_disk)
        return slot

    @staticmethod
    def _release_slot(holding: Holding) -> None:
        if holding.slot is not None:
            holding.slot.release()
            holding.slot = None
