"""How memory is to be managed: the strategy, the budget and the tiers. Plain data, with no torch."""

from dataclasses import dataclass, field

from . import checks
from .budget import Budget, parse_budget, parse_size
from .cards import CARDS, Card, card_name
from .checks import flag, one_of, optional, positive, whole
from .keys import key, with_tuples
from .systems import check_can_hold

STRATEGIES = ("auto", "none", "checkpoint", "offload", "region", "dtr", "gpipe")
SOLVERS = ("asyn", "syn")
HEURISTICS = ("dtr_eq", "dtr", "dtr_local", "lru", "size", "msps", "random")


@dataclass(frozen=True)
class Strategy:
    """A strategy's name and its own options; each strategy reads only those under its name."""

    name: str = key("auto", one_of(*STRATEGIES))
    # Update each weight once its gradient is whole, where that is exact; frees gradients early.
    step_in_backward: bool = key(True, flag, of=("auto", "checkpoint", "offload", "region", "dtr"))
    # With a GPU, let the CPU update what is offloaded; fewer copies, but equal only to rounding.
    step_on_host: bool = key(False, flag, of=("auto", "offload", "region"))
    # Also tile the products around the logits, so that those never exist whole; equal only to rounding.
    split_products: bool = key(False, flag, of=("auto",))

    slices: int | None = key(None, optional(whole(1)), of=("offload",))  # None: 3, or every unit if there are fewer
    checkpoint_activation: bool = key(True, flag, of=("offload",))  # keep only each slice's input, and recompute
    prefetch: int = key(1, whole(0), of=("offload",))  # slices loaded ahead

    solver: str = key("asyn", one_of(*SOLVERS), of=("region",))

    heuristic: str = key("dtr_eq", one_of(*HEURISTICS), of=("dtr",))
    max_recompute: float = key(3.0, positive, of=("dtr",))  # as a multiple of a pass's own operator time
    save_log: bool = key(False, flag, of=("dtr",))  # write the operator log, to replay offline at other budgets

    stages: int | None = key(None, optional(whole(1, 1024)), of=("gpipe",))  # None: the GPU count, or 2 without a GPU
    balance: str | tuple[int, ...] = key("time", checks.balance, with_tuples, of=("gpipe",))
    schedule: str = key("gpipe", one_of("gpipe", "1f1b"), of=("gpipe",))
    checkpoint: str = key("except_last", one_of("always", "except_last", "never"), of=("gpipe",))
    deferred_batch_norm: bool = key(False, flag, of=("gpipe",))  # update running statistics once per batch


@dataclass(frozen=True)
class Hardware:
    """The rates of another machine to plan for. Each one left as None is the card's, or is measured here."""

    gpu: str | None = key(None, optional(card_name))  # a card, which also gives the default budget
    upload_gbps: float | None = key(None, optional(positive))  # slow tier to device, in 1e9 bytes per second
    download_gbps: float | None = key(None, optional(positive))
    tflops: float | None = key(None, optional(positive))
    memory_gbps: float | None = key(None, optional(positive))  # the device's own memory
    disk_gbps: float | None = key(None, optional(positive))  # reads and writes together
    is_at_hand: bool = False  # the job will run, so a card only bounds the default budget, and its rates are measured

    @property
    def is_other_gpu(self) -> bool:
        """Whether the device itself is another, and not only the way to its slow tier."""
        return bool(self.tflops or self.memory_gbps or (self.gpu and not self.is_at_hand))

    @property
    def card(self) -> Card | None:
        return CARDS[self.gpu] if self.gpu else None


@dataclass(frozen=True)
class MemoryOptions:
    strategy: Strategy = field(default_factory=Strategy)
    budget: Budget = key("auto", checks.budget, parse_budget)
    device: str = key("auto", checks.device)
    host_budget: int | None = key(None, optional(checks.size), lambda size: parse_size(size, "host_budget"))
    spill_dir: str | None = key(None, optional(checks.path))  # None: the user's cache folder
    spill_cache: bool = key(True, flag)  # False: the disk tier bypasses the page cache
    hardware: Hardware = field(default_factory=Hardware)
    local_processes: int = 1  # processes of this job that share what `auto` finds free

    def __post_init__(self) -> None:
        if not self.hardware.is_other_gpu:
            check_can_hold(self.budget)
