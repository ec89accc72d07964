"""The releases of torch on which this folder's private names are known to work."""

import os
import warnings
from functools import cache

import torch

OLDEST, NEWEST = (2, 11), (2, 14)


def warn_if_untested() -> None:
    """Once in a process, and of a job's processes only in the first."""
    if os.environ.get("RANK", "0") == "0":
        _check(str(torch.__version__))


@cache
def _check(version: str) -> None:
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        oldest, newest = ("{}.{}".format(*release) for release in (OLDEST, NEWEST))
        warnings.warn(
            f"Tightfit is tested with torch {oldest} to {newest}, and this is torch {version}. It relies on parts of "
            f"torch that change between releases: check your job with `launch verify`, or install torch=={newest}.*",
            stacklevel=3,
        )
