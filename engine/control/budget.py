"""From a budget for the whole process to room for tensors, and from a tensor peak back to a budget."""

from dataclasses import dataclass

from ..spec.budget import MIB

# A margin that no plan may use, for what is allocated between two memory readings, such as the next batch.
_GUARD, _GUARD_SHARE = 10 * MIB, 0.01
# What the floor grows by after a trace (the code for the optimizer, validation and saving), and malloc's overhead.
_SPARE = 16 * MIB
# The floor differs a little from run to run, and a named minimum must hold in the next one too.
_NOISE, _NOISE_SHARE = 8 * MIB, 0.015
# Freed memory kept for reuse where the budget allows, as a share of the tensors that come and go.
_REUSE, _REUSE_SHARE = 32 * MIB, 0.4
# How far a process may pass its expected peak before it pays for giving freed memory back.
_LEEWAY = 0.08
# A GPU moves tensors to join the free memory between them, so it needs no more than this for reuse, and no leeway.
# The floor's margin and its partly used pages add about 150 MiB.
_MOST_GPU_REUSE = 448 * MIB


@dataclass
class ProcessBudget:
    size: int  # for the whole process
    floor: int = 0  # what it takes beside the tensors
    is_gpu_share: bool = False  # then the size is the card's, and ``comfort`` is what bounds the process

    @property
    def ceiling(self) -> int:
        return int(self.size * (1 - _GUARD_SHARE)) - _GUARD

    @property
    def room(self) -> int:
        return self.ceiling - self.floor - _SPARE

    def comfortable_room(self, least: int, share: float) -> int:
        """The room less a share for freed memory that is kept for reuse, which saves each step many page faults."""
        return self.room - int(max(min(share * self.room, (self.room - least) / 2), 0))

    def expected_peak(self, tensor_peak: int, staying: int, stranded: int) -> int:
        """The process's peak for a plan, under which ``staying`` bytes of tensors are never freed."""
        reuse = _REUSE + int(_REUSE_SHARE * (tensor_peak - staying)) + stranded
        reuse = min(reuse, _MOST_GPU_REUSE) if self.is_gpu_share else reuse
        return min(self.floor + tensor_peak + reuse, self.ceiling)

    def comfort(self, expected_peak: int) -> int:
        """The size of the process up to which freed memory is kept for reuse, and not returned to the system."""
        return min(int(expected_peak * (1 if self.is_gpu_share else 1 + _LEEWAY)), self.ceiling)

    def is_ample(self, tensor_peak: float) -> bool:
        """Whether the budget holds with no check before each operator, however the allocator fragments."""
        return self.floor + 2 * tensor_peak + 256 * MIB <= self.ceiling

    def budget_for(self, tensor_peak: float, reached: int = 0) -> int:
        """A budget that works for this peak, in whole MiB. ``reached`` is the process's peak so far."""
        needed = max((self.floor + _SPARE + tensor_peak + _GUARD) / (1 - _GUARD_SHARE), reached)
        return -(-int(needed * (1 + _NOISE_SHARE) + _NOISE) // MIB) * MIB
