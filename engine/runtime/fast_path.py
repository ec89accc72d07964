"""The dispatch function of a planned pass: it compares an operator with its row of the table, runs it, and counts.

An operator takes this path if it needs no recipe, and its inputs and what its row says it allocates fit with no
eviction on demand. Any other takes the slow path, through the interceptor and the executor.

It runs between kernels, with the processor's caches cold, where a Python call costs several times its usual price.
Hence one long function, which repeats the usual cases of ``Storages.is_ready``, ``count`` and ``collect``.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ..compat.dispatch_hooks import Handler
from ..compat.tensors import storage_of
from .cursor import Cursor
from .kernels import Kernels
from .operators import SCALARS, tensors_in
from .storages import Reference, Storages
from .table import Entry, signature_of
from .tiling.tiler import Tiler

# For a storage that was made elsewhere, and for a sparse or nested tensor.
_NOT_READY = (KeyError, NotImplementedError, RuntimeError, TypeError)
# The operator, its kernel, its entry (None for a view), whether the plan acts before it, and whether the plan names
# what it makes. A plain tuple unpacks faster than a named one.
Row = tuple[Any, Any, Entry | None, bool, bool]
NO_ROW: Row = (None, None, None, False, False)


def fast_path(
    rows: list[Row], cursor: Cursor, storages: Storages, kernels: Kernels, tiler: Tiler, slow_path: Handler
) -> Handler:
    ledger, known, counted, dead = storages.ledger, storages.known, storages.counted, storages.dead
    locked_for_next, is_usable, note_death = storages.locked_for_next, storages.is_usable, dead.append
    device, where = storages.device, storages.device.torch_device
    on_cpu = where.type == "cpu"

    def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = cursor.position
        expected, call, entry, has_actions, is_named = rows[position]
        if func is not expected or cursor.is_lost or locked_for_next:
            return slow_path(func, args, kwargs)
        while dead:
            if (reference := dead[-1]).value is not None or known.get(reference.key) is not reference:
                storages.collect()
                break
            del dead[-1], known[reference.key]
            ledger.resident_bytes -= reference.nbytes

        if entry is None:
            try:
                is_ready = (value := known[id(storage_of(args[0]))].value) is None or is_usable(value, False)
            except _NOT_READY:
                is_ready = False
            if not is_ready:
                return slow_path(func, args, kwargs)
            cursor.position = position + 1
            return call(*args, **kwargs) if kwargs else call(*args)

        if has_actions:
            cursor.act(position)
        signature: list[Any] = []
        is_ready = True
        for item in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(item)) is Tensor or kind is Parameter:
                try:
                    value = known[id(storage_of(item))].value
                    signature.append((item.shape, item.dtype))
                except _NOT_READY:
                    is_ready = False
                    break
                if value is not None:
                    if value.pending or not value.resident:
                        ledger.restore_if_room(value)
                    is_ready &= is_usable(value, entry.writes)
            elif kind in SCALARS or (kind is list and item and type(item[0]) is int):
                signature.append(item)
            elif (others := signature_of((item,), storages, entry.writes)) is not None:
                signature += others
            else:
                is_ready = False
        estimate = entry.estimate
        needed, resident = estimate.nbytes + estimate.workspace, ledger.resident_bytes
        if (
            not is_ready
            or (signature != entry.admitted and not entry.admits(signature, kwargs))
            or resident + (needed if ledger.counts_workspace else estimate.nbytes) > ledger.limit
            or kernels.sees_all
            or (entry.writes and tiler.sources)
            or device.shortfall(needed, resident) > 0
        ):
            return slow_path(func, args, kwargs)

        cursor.position = position + 1
        result = call(*args, **kwargs) if kwargs else call(*args)
        ledger.clock += estimate.seconds or 0.0
        if is_named or type(result) is not Tensor:
            made = [tensor for tensor in tensors_in(result) if storages.count(tensor)]
            if is_named:
                cursor.bind([storages.value_of(tensor) for tensor in made])
        elif (key := id(storage := storage_of(result))) not in known or known[key]() is not storage:
            nbytes = storage.nbytes() if (result.is_cpu if on_cpu else result.device == where) else 0
            reference = known[key] = Reference(storage, note_death)
            reference.key, reference.nbytes, reference.value = key, nbytes, None
            counted.append(reference)
            ledger.resident_bytes = resident = ledger.resident_bytes + nbytes
            if resident > ledger.peak_bytes:
                ledger.peak_bytes = resident
        return result

    return dispatch
