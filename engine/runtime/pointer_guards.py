"""Guard the Tensor methods that read memory without calling an operator, and so would miss an absent storage."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, swap
from ..compat.modes import are_modes_bypassed, without_transforms
from ..compat.patching import replaced
from ..compat.serialization import SAVERS, STORAGE_WRITER
from ..compat.tensors import address_of, storage_of
from ..memory.tier import as_bytes
from ..residency.graph import Value
from ..residency.ledger import Queue
from .composite_guards import composites_guarded
from .interceptor import Interceptor
from .operators import is_plain

# How many addresses one kernel launch is assumed to take. The pages of earlier ones are freed only at the next
# operator.
_ADDRESSES_AT_ONCE = 8


class _Loans:
    """Values that stay on the device only for as long as NumPy has arrays over their memory."""

    def __init__(self) -> None:
        self.queues: dict[Value, Queue] = {}  # the eviction queue that each was in before
        self.arrays: Counter[Value] = Counter()
        self.returned: list[Value] = []  # one for each array that has died, which it may do at any moment


_LOANS: weakref.WeakKeyDictionary[Interceptor, _Loans] = weakref.WeakKeyDictionary()


def end_loans(interceptor: Interceptor) -> None:
    """Make tensors evictable again whose NumPy arrays have died. Call between operators."""
    loans, storages = _LOANS.get(interceptor), interceptor.storages
    if loans is None or not (loans.returned and interceptor.kernels.are_real):
        return
    with interceptor.paused():
        while loans.returned:
            value = loans.returned.pop()
            loans.arrays[value] -= 1
            if loans.arrays[value]:
                continue
            del loans.arrays[value]
            if (queue := loans.queues.pop(value, None)) is not None and (storage := value.payload.storage) is not None:
                if not (storage.resizable() or value.payload.slot):  # ``numpy()`` made it unresizable for good.
                    storages.ledger.make_room(0, value.nbytes)
                    swap(storage, storage.clone())
                value.payload.exposed = False
                storages.settle(value, queue)


def _read(interceptor: Interceptor, value: Value) -> None:
    interceptor.ledger.acquire([value])
    interceptor.ledger.unlock([value])


def _address(interceptor: Interceptor, value: Value) -> None:
    """The caller may read or write through the address, as a hand-launched kernel does, until the next operator."""
    slot = value.payload.slot
    if slot and slot.addressable and not (value.consumers or value.recipe):
        # Most callers only compare addresses, so it is not loaded.
        interceptor.storages.shed(interceptor.storages.locked_for_next[-_ADDRESSES_AT_ONCE:])
        if not value.resident:
            value.locks += 1
            interceptor.storages.locked_for_next.append(value)
        return
    interceptor.storages.lock_for_next(value)
    interceptor.ledger.prepare_write(value, keep_copy=True)
    interceptor.ledger.wrote(value)


def _share(interceptor: Interceptor, value: Value) -> None:
    """Another library gets the memory itself, for as long as it likes."""
    interceptor.storages.lock_for_next(value)
    # A weight moves out of the spill file, whose slot a later plan could free while the library still uses it. A
    # dataset keeps its slot, which a data loader's workers may read.
    if value.queue is not None and value.queue is not interceptor.ledger.transient:
        interceptor.storages.reclaim(value)
    _address(interceptor, value)
    interceptor.executor.on_share(value)
    interceptor.storages.pin(value)
    if loans := _LOANS.get(interceptor):
        loans.queues.pop(value, None)


def _lend(interceptor: Interceptor, value: Value) -> None:
    """Like ``_share``, until the arrays are gone."""
    loans = _LOANS.setdefault(interceptor, _Loans())
    end_loans(interceptor)
    queue = loans.queues.get(value, value.queue)
    _share(interceptor, value)
    if queue is not None and CAN_SWAP:
        loans.queues[value] = queue


def _in_turn(interceptor: Interceptor, value: Value) -> None:
    """The caller reads one storage after another, and is done with the earlier ones."""
    interceptor.storages.unlock_after_operator()
    interceptor.storages.lock_for_next(value)


_GUARDS = {
    "tolist": _read,
    "__repr__": _read,
    "data_ptr": _address,
    **({"const_data_ptr": _address} if hasattr(Tensor, "const_data_ptr") else {}),
    "untyped_storage": _address,
    "__dlpack__": _share,
}
_TO_NUMBER = ("__bool__", "__index__", "__int__", "__float__", "__complex__")


@contextmanager
def guarded(interceptor: Interceptor) -> Iterator[None]:
    methods = {name: _wrap(getattr(Tensor, name), guard, interceptor) for name, guard in _GUARDS.items()}
    methods |= {name: _as_element(getattr(Tensor, name), interceptor) for name in _TO_NUMBER}
    methods["numpy"] = _numpy(interceptor)
    methods["__cuda_array_interface__"] = _cuda_array_interface(interceptor)
    savers = {name: _saver(getattr(torch.serialization, name), interceptor) for name in SAVERS}
    copier = {"clone": _clone(interceptor)}
    with (
        replaced(Tensor, methods),
        replaced(torch.serialization, savers),
        replaced(UntypedStorage, copier),
        composites_guarded(interceptor),
    ):
        yield


def _as_element(convert: Callable[[Tensor], Any], interceptor: Interceptor) -> Callable[[Tensor], Any]:
    """For ``__float__`` and the like, whose operator is hidden while ``torch.tensor`` reads a list of tensors."""
    read = _wrap(convert, _read, interceptor)

    @functools.wraps(convert)
    def to_number(tensor: Tensor) -> Any:
        return read(tensor) if are_modes_bypassed() else convert(tensor)

    return to_number


def _numpy(interceptor: Interceptor) -> Callable[..., Any]:
    convert = Tensor.numpy
    lend = _wrap(convert, _lend, interceptor)

    @functools.wraps(convert)
    def numpy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (interceptor.is_watching and tensor.is_cpu):  # From a GPU it refuses, or copies by an operator.
            return convert(tensor, *args, **kwargs)
        array = None
        try:
            return (array := lend(tensor, *args, **kwargs))
        finally:
            loans, value = _LOANS.get(interceptor), _find(interceptor, tensor)
            if loans and value and value in loans.queues:
                loans.arrays[value] += 1
                if array is None:
                    loans.returned.append(value)
                else:
                    weakref.finalize(array, loans.returned.append, value)

    return numpy


def _clone(interceptor: Interceptor) -> Callable[[UntypedStorage], UntypedStorage]:
    """``deepcopy`` copies a tensor's storage. Only a copy that an operator has made counts, and can leave."""
    own_clone = UntypedStorage.clone

    def clone(storage: UntypedStorage) -> UntypedStorage:
        if not interceptor.is_watching or storage.device != interceptor.storages.device.torch_device:
            return own_clone(storage)
        with without_transforms():
            return storage_of(as_bytes(storage).clone())

    return clone


def _cuda_array_interface(interceptor: Interceptor) -> property:
    """CuPy and Numba keep the address. They ask any tensor, and one that refuses shares nothing."""
    describe = vars(Tensor)["__cuda_array_interface__"].fget
    share = _wrap(describe, _share, interceptor)

    def get(tensor: Tensor) -> Any:
        describe(tensor)
        return share(tensor)

    return property(get)


def _saver(save: Callable[..., None], interceptor: Interceptor) -> Callable[..., None]:
    """``torch.save`` gathers every storage before it writes any. It asks each one's size just before each use."""

    def wrapper(*args: Any, **kwargs: Any) -> None:
        if not interceptor.is_watching:
            return save(*args, **kwargs)
        names = ("nbytes", STORAGE_WRITER)
        uses = {name: _wrap(getattr(UntypedStorage, name), _in_turn, interceptor) for name in names}
        uses["data_ptr"] = _identity_or_address
        gathering = {"untyped_storage": _wrap(storage_of, _in_turn, interceptor)}
        with replaced(UntypedStorage, uses), replaced(Tensor, gathering):
            return save(*args, **kwargs)

    return wrapper


def _identity_or_address(storage: UntypedStorage) -> int:
    """``torch.save`` tells storages apart by their addresses, and one that has left hands its address on."""
    address = address_of(storage)
    is_compared = sys._getframe(1).f_globals is vars(torch.serialization)
    return id(storage) if address and is_compared and storage.resizable() else address


def _wrap(method: Any, guard: Callable[[Interceptor, Value], None], interceptor: Interceptor) -> Any:
    @functools.wraps(method)
    def wrapper(holder: Tensor | UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if interceptor.is_watching and (value := _find(interceptor, holder)):
            if guard in (_address, _share, _lend) and isinstance(holder, Tensor):
                interceptor.tiler.before_write(holder)
            with without_transforms(), interceptor.paused():
                guard(interceptor, value)
            interceptor.executor.on_read()
        return method(holder, *args, **kwargs)

    return wrapper


def _find(interceptor: Interceptor, holder: Tensor | UntypedStorage) -> Value | None:
    if isinstance(holder, UntypedStorage):
        return interceptor.storages.find(holder)
    if torch.nn.parameter.is_lazy(holder) or not is_plain(tensor := torch.func.debug_unwrap(holder)):
        return None
    return interceptor.storages.find(storage_of(tensor))
