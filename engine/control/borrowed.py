"""Weights on memory that is not PyTorch's own, such as a mapped checkpoint's or a NumPy array's.

The runtime copies such a weight so that it can leave the device. Whatever else views that memory must not be cut off.
"""

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from traceback import walk_stack

import numpy
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, swap
from ..compat.ownership import count_views
from ..compat.tensors import address_of, inner_tensors, storage_of
from ..memory.host_tensors import READ_BETWEEN_SHEDS
from ..memory.process import mappings
from ..runtime.builder import MappedReads, is_borrowed
from ..runtime.operators import is_plain
from ..runtime.runtime import Runtime


def keep_other_views(runtime: Runtime, tensors: list[Tensor]) -> None:
    """Keep other views of these weights' memory valid.

    A mapped checkpoint's storage is repointed to a copy, which all of its views then see. Any other memory that
    something else views is pinned.
    """
    storages, reads = runtime.storages, MappedReads()
    parts = {id(part): part for tensor in tensors for part in inner_tensors(tensor) if is_plain(part)}.values()
    borrowed = {storage_of(part): value for part in parts if is_borrowed(value := storages.value_of(part))}
    if not (borrowed and runtime.kernels.are_real):  # A run by shapes copies none.
        return
    counts, arrays = Counter(map(storage_of, parts)), None
    files = [range(start, end) for start, end, access, path in mappings() if path.startswith("/") and access != "rw-s"]
    for storage, value in borrowed.items():
        start, is_viewed = address_of(storage), count_views(storage) > counts[storage]
        is_in_file = storage.device.type == "cpu" and any(start in file for file in files)
        if is_viewed and is_in_file and CAN_SWAP:
            runtime.ledger.make_room(0, value.nbytes + min(value.nbytes, READ_BETWEEN_SHEDS))
            swap(storage, pages := reads.clone(storage))
            weakref.finalize(storage, UntypedStorage.nbytes, pages)  # An array over them must not outlive its mapping.
            storages.settle(value, runtime.ledger.persistent)
            continue
        if not (is_viewed or is_in_file):
            arrays = list(map(numpy.lib.array_utils.byte_bounds, _arrays())) if arrays is None else arrays
            is_viewed = any(low < start + value.nbytes and start < high for low, high in arrays)
        if is_viewed:
            storages.pin(value)


def _arrays() -> Iterator[numpy.ndarray]:
    """Those that Python code can reach. The collector lists neither arrays nor containers that hold only arrays."""
    holders = [*gc.get_objects(), *(frame.f_locals for frame, _ in walk_stack(sys._getframe()))]
    while holders:
        for item in gc.get_referents(holders.pop()):
            if issubclass(type(item), numpy.ndarray):
                yield item
            elif type(item) in (dict, tuple) and not gc.is_tracked(item):
                holders.append(item)
