"""Turn whatever ended a job into result.json's status, one message and an exit code."""

import errno
import signal
from dataclasses import dataclass

import torch

from ..memory.cuda_allocator import is_out_of_gpu_memory
from ..spec.errors import BudgetTooSmall, ConfigError, Fault, TightfitError, causes_of
from ..training.signals import StopNow

_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc", "memoryerror"),
    *("alloc_failed", "allocation_failed"),  # the statuses of cuBLAS and cuDNN
)
_LONE_SAMPLE = "Expected more than 1 value per channel when training"
_PEER_GONE = ("closed by peer", "reset by peer", "broken pipe", "connection closed", "socket closed")


@dataclass
class Failure:
    status: str
    message: str
    exit_code: int
    minimum_bytes: int | None = None
    trace: str | None = None  # for a fault in code, where the user needs to see the place


def describe_failure(error: BaseException) -> Failure:
    for cause in causes_of(error):
        if isinstance(cause, Fault) and cause.__cause__ is not None:
            continue  # The original says more. Another process, or a loader's worker, sends only the text.
        if isinstance(cause, TightfitError) and not isinstance(cause, Fault):
            minimum = cause.minimum_bytes if isinstance(cause, BudgetTooSmall) else None
            return Failure(cause.status, str(cause), cause.exit_code, minimum)
        if isinstance(cause, KeyboardInterrupt):
            number = cause.number if isinstance(cause, StopNow) else signal.SIGINT
            message = f"Stopped at once by {signal.Signals(number).name}, with no new checkpoint."
            return Failure("interrupted", message, 128 + number)
        if _is_out_of_memory(cause):
            return Failure("oom", _out_of_memory_advice(cause), 1)
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full ({cause}). Free some space, or move the run with hydra.run.dir=DIR."
            return Failure("failed", message, 1)
        if isinstance(cause, ValueError | Fault) and _LONE_SAMPLE in str(cause):
            message = (
                f"Batch norm cannot train on a single sample ({cause}). Choose a batch_size that does not leave one "
                "sample for an epoch's last batch, and microbatches that leave at least two in each piece."
            )
            return Failure("failed", message, ConfigError.exit_code)
    fault = error if isinstance(error, Fault) else Fault.of(error)
    return Failure("failed", str(fault), 1, trace=fault.trace)


def is_lost_peer(error: BaseException) -> bool:
    if isinstance(error, torch.distributed.DistNetworkError):
        return True
    return isinstance(error, RuntimeError | Fault) and any(words in str(error).lower() for words in _PEER_GONE)


def lost_peer() -> Failure:
    return Failure(
        "failed",
        "Another process of the job died without a message: it was killed or it crashed. "
        "If the system ran out of memory, set a smaller budget or lower nproc.",
        1,
    )


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or is_out_of_gpu_memory(error):
        return True
    text = str(error).lower()
    return isinstance(error, RuntimeError | OSError | Fault) and any(words in text for words in _OUT_OF_MEMORY)


def _out_of_memory_advice(error: BaseException) -> str:
    detail = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    is_capped = " allowed;" in str(error)  # how PyTorch's allocator says that it has a cap
    first = "Raise budget if more is free" if is_capped else "Use strategy=auto with a budget below what is free"
    return f"Out of memory ({detail}). {first}, raise microbatches, or lower batch_size."
