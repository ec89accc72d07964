"""How memory is to be managed: the strategy, the budget and the tiers. Plain data, with no torch."""

from dataclasses import dataclass, field

from .budget import Budget

STRATEGIES = ("auto", "none", "checkpoint", "offload", "region", "dtr", "gpipe")
SOLVERS = ("asyn", "syn")
HEURISTICS = ("dtr_eq", "dtr", "dtr_local", "lru", "size", "msps", "random")


@dataclass(frozen=True)
class Strategy:
    """A strategy's name and its own options; each strategy reads only those under its name."""

    name: str = "auto"
    # auto, checkpoint, offload, region, dtr: update each weight as soon as its gradient is whole, where exact
    step_in_backward: bool = True
    # auto, offload, region: let the host update what is on the slow tier; on a GPU, equal only to rounding
    step_on_host: bool = False
    # auto: also run the products around a row-wise chain in pieces; equal only to rounding
    split_products: bool = False
    # offload
    slices: int | None = None  # None: 3, or every unit of a model that has fewer
    checkpoint_activation: bool = True
    prefetch: int = 1  # slices loaded ahead
    # region
    solver: str = "asyn"
    # dtr
    heuristic: str = "dtr_eq"
    max_recompute: float = 3.0  # replay time allowed, as a multiple of a pass's own operator time
    save_log: bool = False
    # gpipe
    stages: int | None = None  # None: the GPU count, or 2 without a GPU
    balance: str | tuple[int, ...] = "time"
    schedule: str = "gpipe"
    checkpoint: str = "except_last"
    deferred_batch_norm: bool = False


@dataclass(frozen=True)
class Hardware:
    """Figures of another machine to plan for. Each one left as None is measured here."""

    upload_gbps: float | None = None  # slow tier to device, in 1e9 bytes per second
    download_gbps: float | None = None
    tflops: float | None = None
    memory_gbps: float | None = None  # the device's own memory

    @property
    def is_other_gpu(self) -> bool:
        """Whether the device itself is another, and not only the way to its slow tier."""
        return self.tflops is not None or self.memory_gbps is not None


@dataclass(frozen=True)
class MemoryOptions:
    strategy: Strategy = field(default_factory=Strategy)
    budget: Budget = field(default_factory=Budget)
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    host_budget: int | None = None
    spill_dir: str | None = None  # None: the user's cache folder
    spill_cache: bool = True  # False: the disk tier bypasses the page cache
    hardware: Hardware = field(default_factory=Hardware)
    local_processes: int = 1  # processes of this job that share what `auto` finds free
