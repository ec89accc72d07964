"""Refuse at once on an operating system where a budget cannot be held."""

import sys

from .budget import Budget
from .errors import Unsupported


def refuse_windows() -> None:
    """Call before importing the runtime or the launcher, which need POSIX from their imports on."""
    if sys.platform == "win32":
        raise Unsupported(
            "Tightfit does not run on Windows itself, where it can neither measure nor give back a process's memory. "
            "Run it under WSL 2, which can use the GPU too: `wsl --install`, then install Tightfit there."
        )


def check_can_hold(budget: Budget) -> None:
    """A size bounds the whole process, whose current memory is read from /proc. A share counts only tensors."""
    if budget.size is not None and sys.platform != "linux":
        raise Unsupported(
            f"budget={budget} cannot be held on this system ({sys.platform}): only Linux shows and lowers the memory "
            "that a process holds now. Use a share, such as budget=50%, or run in a Linux container or virtual machine."
        )
