"""PyTorch's caching allocator on one GPU: its settings, its figures and its cap."""

import logging
import os
from typing import NamedTuple

import torch

from ..compat.memory import allocator_settings, set_allocator_settings
from ..spec.budget import MIB
from ..spec.errors import ConfigError

log = logging.getLogger(__name__)

# The allocator checks its cap against a request, and then maps whole pages of this size.
PAGE = 20 * MIB
# Requests up to this size are served from a pool of their own.
SMALL = MIB
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # PyTorch reads the first that is set.
# The user's own caps on the GPUs that are under ours now, so that one job does not take another's for the user's.
_own_fractions: dict[torch.device, float] = {}


class Block(NamedTuple):
    address: int
    nbytes: int
    is_free: bool


class Allocator:
    def __init__(self, device: torch.device, total: int) -> None:
        self._device, self._total = device, total
        # The cap of cudaMallocAsync leaves out what its pool keeps, and a plugged-in allocator need have none.
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise ConfigError(
                f"A budget needs PyTorch's native CUDA allocator, and this process uses {backend}. "
                f"Take the backend out of {' or '.join(_VARIABLES)}, and plug in no other allocator."
            )
        self.is_expandable = self._expand_segments()
        first = torch.zeros(1, device=device)  # The context exists from the first kernel on.
        if self.stats()["allocated"]["current"] < first.nbytes:
            raise ConfigError("A budget needs PyTorch's caching allocator. Unset PYTORCH_NO_CUDA_MEMORY_CACHING.")
        # cuBLAS keeps its workspace for good. Taken later, it would split the range that large tensors need whole.
        torch.cuda.current_blas_handle()
        self._own_fraction = _own_fractions.setdefault(device, torch.cuda.get_per_process_memory_fraction(device))
        self.cap = self.own_cap = self._own_fraction * total

    def stats(self) -> dict[str, dict[str, int]]:
        """Bytes that are allocated, and reserved (allocated or cached)."""
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        return {kind: stats[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved")}

    def confine(self, nbytes: float) -> None:
        """At its cap the allocator frees its cache before it gives up."""
        self.cap = min(max(nbytes - PAGE, 0), self.own_cap)
        fraction = self.cap / self._total if self.cap < self.own_cap else self._own_fraction
        torch.cuda.set_per_process_memory_fraction(fraction, self._device)
        self.shed(self.stats()["reserved"]["current"])

    def shed(self, reserved: int) -> int:
        """Return what stays reserved. The cap only stops growth: a cache that is past it is kept, and used."""
        if reserved <= self.cap + PAGE:
            return reserved
        torch.cuda.empty_cache()
        return self.stats()["reserved"]["current"]

    def allocate(self, nbytes: int) -> torch.UntypedStorage | None:
        """None if the allocator has no room, even after giving its cache back."""
        try:
            return torch.UntypedStorage(nbytes, device=self._device)
        except RuntimeError as error:
            if is_out_of_gpu_memory(error):
                return None
            raise

    def ranges(self) -> list[list[Block]]:
        """The blocks of each mapped range that the current stream's large tensors are allocated from, by address."""
        wanted = self._device.index, torch.cuda.current_stream(self._device).cuda_stream, "large", (0, 0)
        return [
            [Block(block["address"], block["size"], block["state"] == "inactive") for block in segment["blocks"]]
            for segment in torch.cuda.memory_snapshot()
            if (segment["device"], segment["stream"], segment["segment_type"], segment["segment_pool_id"]) == wanted
        ]

    def close(self) -> None:
        _own_fractions.pop(self._device, None)

    def _expand_segments(self) -> bool:
        """In fixed segments, one tensor that stays keeps the memory of all its evicted neighbours."""
        own = _settings()
        if "expandable_segments" in own:
            return "expandable_segments:True" in own.replace(" ", "")
        torch.cuda.empty_cache()
        stats = self.stats()
        _set_expandable(own, True)
        try:  # More than is cached, so that a page is mapped: some drivers cannot, as under WSL.
            torch.UntypedStorage(stats["reserved"]["current"] - stats["allocated"]["current"] + 1, device=self._device)
        except RuntimeError as error:
            _set_expandable(own, False)
            cause = str(error).partition("\n")[0]
            log.warning("Expandable segments are off (%s), so a tight budget may run out of memory.", cause)
            return False
        return True


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """PyTorch 2.11 asks NVML for its message, and fails an assertion instead where NVML refuses, as under MIG."""
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or ("NVML_SUCCESS" in text and "CUDACachingAllocator" in text)


def _settings() -> str:
    """PyTorch 2.11 does not tell, but it starts from the environment."""
    if (settings := allocator_settings()) is not None:
        return settings
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def _set_expandable(own: str, is_on: bool) -> None:
    # Some settings go back to their defaults unless they are given again.
    set_allocator_settings(f"{own.strip(', ')},expandable_segments:{is_on}".lstrip(","))
