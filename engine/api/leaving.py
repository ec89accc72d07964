"""Before a block ends, put the tensors where the rest of the script can do without the runtime."""

import logging

from torch import Tensor

from ..batches.containers import map_tensors
from ..control.enforcer import BudgetEnforcer
from ..control.roster import Roster
from ..runtime.runtime import Runtime
from ..spec.budget import MIB, format_bytes

log = logging.getLogger(__name__)

# What a tight budget has taken from the libraries' code, and what the interpreter's exit reads of it again.
_LIBRARY_PAGES = 256 * MIB


def prepare_to_leave(runtime: Runtime, enforcer: BudgetEnforcer, roster: Roster) -> None:
    if runtime.device.asynchronous:
        _leave_the_gpu_if_full(runtime, roster)
    elif runtime.device.used_bytes() + _LIBRARY_PAGES > enforcer.process_budget.ceiling:
        enforcer.clear_space(_LIBRARY_PAGES)


def warn_if_passed(enforcer: BudgetEnforcer) -> None:
    """For what no later call has refused. An error now would only lose the work."""
    if (reached := enforcer.reached()) > enforcer.process_budget.size:
        log.warning(
            "The process reached %s, which is past its budget of %s. Tensors that the block does not see, and memory "
            "that is no tensor's, cannot leave.",
            format_bytes(reached),
            format_bytes(enforcer.process_budget.size),
        )


def _leave_the_gpu_if_full(runtime: Runtime, roster: Roster) -> None:
    """Every tensor is whole after the block, so a job that is larger than the GPU ends on the host."""
    with runtime.interceptor.paused():
        absent = sum(value.nbytes for value in runtime.storages.values() if value.live and not value.resident)
    if absent <= runtime.device.free_bytes():
        return
    log.warning(
        "The GPU has no room for %s of tensors: the model and its optimizers go to the CPU.", format_bytes(absent)
    )
    with runtime.on(watching=True):
        roster.find_optimizers()
        roster.model.cpu()
        for state in (state for optimizer in roster.optimizers for state in optimizer.state.values()):
            state.update(map_tensors(state, Tensor.cpu))
