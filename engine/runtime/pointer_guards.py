"""Guard the Tensor methods that read memory without calling an operator, and so would miss an absent storage."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.dispatch import never_compiled
from ..compat.extensions import pointers_keeping, to_dlpack, without_dlpack_shortcut
from ..compat.memory import CAN_SWAP
from ..compat.modes import are_modes_bypassed, without_transforms
from ..compat.patching import replaced
from ..compat.redirects import redirected
from ..compat.serialization import SAVERS, STORAGE_SHARERS, STORAGE_WRITER
from ..compat.tensors import address_of, storage_of
from ..memory.host_tensors import HostTensors
from ..memory.tier import as_bytes
from ..residency.graph import Value
from ..spec.errors import Unsupported
from .composite_guards import composites_guarded
from .extension_guards import check_thread, extensions_guarded
from .interceptor import Interceptor
from .launches import Address
from .loans import Holder
from .operators import is_plain

_ADDRESSES = ("data_ptr", "const_data_ptr") if hasattr(Tensor, "const_data_ptr") else ("data_ptr",)
_TO_NUMBER = ("__bool__", "__index__", "__int__", "__float__", "__complex__")
_share = Interceptor.share
_OpenHost = Callable[[], AbstractContextManager[HostTensors | None]]


def end_loans(interceptor: Interceptor) -> None:
    """Make tensors evictable again whose NumPy arrays and addresses have died. Call between operators."""
    if interceptor.loans.returned and interceptor.kernels.are_real:
        with interceptor.paused():
            interceptor.loans.end_returned()


def _read(interceptor: Interceptor, value: Value) -> None:
    interceptor.ledger.acquire([value])
    interceptor.ledger.unlock([value])


def _in_turn(interceptor: Interceptor, value: Value) -> None:
    """The caller reads one storage after another, and is done with the earlier ones."""
    interceptor.storages.unlock_after_operator()
    interceptor.storages.lock_for_next(value)


@contextmanager
def guarded(interceptor: Interceptor, open_host: _OpenHost) -> Iterator[None]:
    methods = {name: _wrap(getattr(Tensor, name), _read, interceptor) for name in ("tolist", "__repr__")}
    methods |= {name: _launching(getattr(Tensor, name), interceptor, gives_address=True) for name in _ADDRESSES}
    methods |= {name: _as_element(getattr(Tensor, name), interceptor) for name in _TO_NUMBER}
    methods["untyped_storage"] = _launching(Tensor.untyped_storage, interceptor, gives_address=False)
    methods["__dlpack__"] = _wrap(Tensor.__dlpack__, _share, interceptor)
    methods["numpy"] = _numpy(interceptor)
    methods["__cuda_array_interface__"] = _cuda_array_interface(interceptor)
    savers = {name: _saver(getattr(torch.serialization, name), interceptor, open_host) for name in SAVERS}
    of_storages = {name: _wrap(getattr(UntypedStorage, name), _share, interceptor) for name in STORAGE_SHARERS}
    of_storages["clone"] = _clone(interceptor)
    with (
        replaced(Tensor, methods),
        replaced(torch.serialization, savers),
        replaced(UntypedStorage, of_storages),
        redirected(to_dlpack, lambda convert: _wrap(convert, _share, interceptor)),
        without_dlpack_shortcut(),
        pointers_keeping(Address),
        replaced(torch.cuda.CUDAGraph, dict.fromkeys(("capture_begin", "replay"), _refuse_cuda_graph)),
        composites_guarded(interceptor),
        extensions_guarded(interceptor),
    ):
        yield


def _launching(method: Callable[[Tensor], Any], interceptor: Interceptor, gives_address: bool) -> Any:
    """The caller may read and write through what it gets, as a kernel from Triton or ctypes does."""

    @functools.wraps(method)
    @never_compiled
    def wrapper(tensor: Tensor) -> Any:
        if not (interceptor.is_watching and (value := _find(interceptor, tensor))):
            if gives_address:
                check_thread(interceptor, tensor)
            return method(tensor)
        if interceptor.launch and interceptor.launch.is_over_for(sys._getframe(1)):
            interceptor.end_launch()
        interceptor.tiler.before_write(tensor)
        with without_transforms(), interceptor.paused(in_launch=True):
            launch = interceptor.begin_launch()
            launch.take([torch.func.debug_unwrap(tensor)], is_planned=gives_address)
        interceptor.executor.on_read()
        return Address.held_by(launch.hold_address(value), method(tensor)) if gives_address else method(tensor)

    return wrapper


def _refuse_cuda_graph(*_: Any, **__: Any) -> None:
    raise Unsupported(
        "A CUDA graph keeps its tensors' addresses, which change as tensors leave and come back. Run without it: "
        "for torch.compile, use mode='default' or 'max-autotune-no-cudagraphs'."
    )


def _as_element(convert: Callable[[Tensor], Any], interceptor: Interceptor) -> Callable[[Tensor], Any]:
    """For ``__float__`` and the like, whose operator is hidden while ``torch.tensor`` reads a list of tensors."""
    read = _wrap(convert, _read, interceptor)

    @functools.wraps(convert)
    def to_number(tensor: Tensor) -> Any:
        return read(tensor) if are_modes_bypassed() else convert(tensor)

    return to_number


def _numpy(interceptor: Interceptor) -> Callable[..., Any]:
    convert = Tensor.numpy

    @functools.wraps(convert)
    def numpy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (interceptor.is_watching and tensor.is_cpu):  # From a GPU it refuses, or copies by an operator.
            return convert(tensor, *args, **kwargs)
        end_loans(interceptor)
        holder = Holder() if CAN_SWAP else None
        array = _wrap(convert, functools.partial(_share, holder=holder), interceptor)(tensor, *args, **kwargs)
        weakref.finalize(array, lambda holder: None, holder)
        return array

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


def _saver(save: Callable[..., None], interceptor: Interceptor, open_host: _OpenHost) -> Callable[..., None]:
    """``torch.save`` gathers every storage before it writes any. It asks each one's size just before each use."""

    def wrapper(*args: Any, **kwargs: Any) -> None:
        if not interceptor.is_watching:
            return save(*args, **kwargs)
        names = ("nbytes", STORAGE_WRITER)
        uses = {name: _wrap(getattr(UntypedStorage, name), _in_turn, interceptor) for name in names}
        uses["data_ptr"] = _identity_or_address
        gathering = {"untyped_storage": _wrap(storage_of, _in_turn, interceptor)}
        with ExitStack() as stack:
            if host := stack.enter_context(open_host()):
                uses["cpu"] = _to_host(stack.enter_context(host.copying_in_turn()), interceptor)
            with replaced(UntypedStorage, uses), replaced(Tensor, gathering):
                return save(*args, **kwargs)

    return wrapper


def _to_host(copy_of: Callable[[UntypedStorage], UntypedStorage], interceptor: Interceptor) -> Any:
    own_cpu = UntypedStorage.cpu
    return lambda storage: (copy_of if interceptor.is_watching and storage.is_cuda else own_cpu)(storage)


def _identity_or_address(storage: UntypedStorage) -> int:
    """``torch.save`` tells storages apart by their addresses, and one that has left hands its address on."""
    address = address_of(storage)
    is_compared = sys._getframe(1).f_globals is vars(torch.serialization)
    return id(storage) if address and is_compared else address


def _wrap(method: Any, guard: Callable[[Interceptor, Value], None], interceptor: Interceptor) -> Any:
    @functools.wraps(method)
    @never_compiled
    def wrapper(holder: Tensor | UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if interceptor.is_watching and (value := _find(interceptor, holder)):
            if guard not in (_read, _in_turn) and isinstance(holder, Tensor):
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
