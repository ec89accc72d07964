"""Before a block ends, put the tensors where the rest of the script can do without the runtime."""

import logging
from contextlib import nullcontext

from torch import Tensor

from ..batches.containers import map_tensors
from ..control.limits import Limits
from ..control.tensors import TensorRegistry
from ..memory.available import available_ram
from ..runtime.runtime import Runtime
from ..spec.budget import MIB, format_bytes

log = logging.getLogger(__name__)

# What a tight budget has taken from the libraries' code, and what the interpreter's exit reads of it again.
_LIBRARY_PAGES = 256 * MIB


def prepare_to_leave(runtime: Runtime, limits: Limits, tensors: TensorRegistry, ends_process: bool) -> None:
    if runtime.device.asynchronous:
        if not ends_process:
            _leave_the_gpu_if_full(runtime, tensors)
    elif runtime.device.used_bytes() + _LIBRARY_PAGES > limits.process.ceiling:
        limits.clear_space(_LIBRARY_PAGES)


def warn_if_passed(limits: Limits) -> None:
    """For what no later call has refused. An error now would only lose the work."""
    if (reached := limits.reached()) > limits.process.size:
        log.warning(
            "The process reached %s, which is past its budget of %s. Tensors that the block does not see, and memory "
            "that is no tensor's, cannot leave.",
            format_bytes(reached),
            format_bytes(limits.process.size),
        )


def _leave_the_gpu_if_full(runtime: Runtime, tensors: TensorRegistry) -> None:
    """Every tensor is whole after the block, so a job that is larger than the GPU ends on the host."""
    with runtime.interceptor.paused():
        absent = sum(value.nbytes for value in runtime.storages.values() if value.live and not value.resident)
    if absent <= runtime.device.free_bytes():
        return
    log.warning(
        "The GPU has no room for %s of tensors: the model and its optimizers go to the CPU.", format_bytes(absent)
    )
    exceeds_ram = absent + runtime.ledger.resident_bytes > available_ram()  # It then ends in a mapped file.
    with runtime.on(watching=True), runtime.building() if exceeds_ram else nullcontext():
        tensors.find_optimizers()
        tensors.model.cpu()
        for state in (state for optimizer in tensors.optimizers for state in optimizer.state.values()):
            state.update(map_tensors(state, Tensor.cpu))
