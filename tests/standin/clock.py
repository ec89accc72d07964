"""``time.perf_counter`` reads the modelled time that the host has waited for, in place of real time."""

import itertools
import time

from .library import host_seconds

real_perf_counter = time.perf_counter


def install():
    readings = itertools.count()
    # No two readings are equal, since callers divide by their difference.
    time.perf_counter = lambda: host_seconds() + next(readings) * 1e-7
