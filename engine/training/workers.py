"""Hold the data loader's worker processes to the budget, as the job's own process is."""

from ..spec.budget import MIB, format_bytes
from ..spec.errors import BudgetTooSmall
from .session import Session


def worker_peak(session: Session) -> int:
    """Of this process's workers."""
    return max(reader.worker_peak_bytes for reader in (session.train, session.val) if reader is not None)


def check_workers(session: Session, known_minimum: int = 0) -> None:
    """Every process calls it. A worker runs the dataset's own code, so its peak is known only afterwards."""
    memory, is_on_cpu = session.job.memory, session.controller.device.type == "cpu"
    key, limit = ("budget", memory.budget.size) if is_on_cpu else ("host_budget", memory.host_budget)
    if not session.job.workers or limit is None:
        return
    peak = int(session.ranks.max([worker_peak(session)])[0])
    enough = (int(peak * 1.02) // MIB + 16) * MIB  # a process's size differs a little from run to run
    if peak > limit and enough > known_minimum * is_on_cpu:
        message = (
            f"{key}={format_bytes(limit)} is too small: a data loader's worker took {format_bytes(peak)} to read its "
            f"batches. Rerun with {key}={format_bytes(enough)}, or lower batch_size."
        )
        session.ranks.raise_together(BudgetTooSmall(message, enough if is_on_cpu else None))
