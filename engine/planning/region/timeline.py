"""Lay a region problem out over the moments of a step, so that the bytes of any plan are sums of rows.

With R regions, moment r is region r's forward and moment 2R-1-r is its backward. Weights used by the same regions come
and go together, as one *bundle*. A set of regions, or of bundles, is a boolean mask.

Invariant: offloading a bundle never adds bytes at any moment, so offloading all of them gives the lowest peak.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from ...spec.errors import ConfigError
from .problem import RegionProblem, Weight

Mask = NDArray[np.bool_]
Bytes = NDArray[np.int64]


class Timeline:
    """Each matrix has a row per bundle, and a column per moment (``users``: per region)."""

    def __init__(self, problem: RegionProblem) -> None:
        self.upload_rate, self.download_rate = problem.upload_bytes_per_second, problem.download_bytes_per_second
        if not (self.upload_rate > 0 and self.download_rate > 0):
            raise ConfigError(
                f"Bandwidths must be above zero; got {self.upload_rate} bytes/s up and {self.download_rate} down."
            )
        regions, bundles = problem.regions, _bundles(problem)
        self.region_count, self.moments = len(regions), 2 * len(regions)
        self.seconds = [r.forward_seconds for r in regions] + [r.backward_seconds for r in reversed(regions)]
        self.ids = [[weight.id for weight in weights] for weights in bundles.values()]
        self.users = np.zeros((len(bundles), len(regions)), bool)
        for row, users in enumerate(bundles):
            self.users[row, users] = True

        def column(name: str, dtype: type = np.int64) -> NDArray:
            return np.array([sum(getattr(w, name) for w in ws) for ws in bundles.values()], dtype)[:, None]

        self._weight, self._gradient = column("bytes"), column("gradient_bytes")
        self._used = np.hstack([self.users, self.users[:, ::-1]])
        now = np.arange(self.moments)
        born = np.array([self.backward_of(users[-1]) for users in bundles], int)[:, None]
        complete = np.array([self.backward_of(users[0]) for users in bundles], int)[:, None]
        self._growing = (born <= now) & (now <= complete)
        self._kept = self._weight + column("state_bytes") + self._gradient * (born <= now)

        other = [r.forward_bytes for r in regions] + [r.backward_bytes for r in reversed(regions)]
        self.all_kept: Bytes = np.array(other, np.int64) + self._kept.sum(0)
        self.saved = self.savings(lead=0)
        # Weights that two moments in a row use stay between them.
        self.uploads: Bytes = self._weight * (self._used & ~_shifted(self._used, 1))
        self.downloads: Bytes = self._gradient * (now == complete)
        self.extra_seconds = column("offload_seconds", float)[:, 0]
        self.costs = self.uploads.sum(1) / self.upload_rate + self.downloads.sum(1) / self.download_rate
        self.costs += self.extra_seconds

    def backward_of(self, region: int) -> int:
        return self.moments - 1 - region

    def savings(self, lead: int) -> Bytes:
        """The bytes that each bundle frees, if it arrives ``lead`` moments early and its gradient leaves late."""
        present, growing = self._used.copy(), self._growing
        for early in range(1, lead + 1):
            present |= _shifted(self._used, -early)
        if lead:
            growing = growing | _shifted(growing, 1)
        return np.maximum(self._kept - self._weight * present - self._gradient * growing, 0)

    def bundles_of(self, regions: Mask) -> Mask:
        """The bundles that leave when these regions are offloaded."""
        return np.asarray(~(self.users & ~regions).any(1))

    def regions_of(self, bundles: Mask) -> Mask:
        """The regions to offload so that these bundles leave."""
        return np.asarray(self.users[bundles].any(0))

    def memory(self, bundles: Mask) -> Bytes:
        """Bytes at each moment with these bundles offloaded, uploaded on demand and downloaded at once."""
        return self.all_kept - self.saved[bundles].sum(0)


def _bundles(problem: RegionProblem) -> dict[tuple[int, ...], list[Weight]]:
    """Weights by the regions that use them, earliest first."""
    weights: dict[Hashable, Weight] = {}
    users: dict[Hashable, set[int]] = defaultdict(set)
    for index, region in enumerate(problem.regions):
        for weight in region.weights:
            if weights.setdefault(weight.id, weight) != weight:
                raise ValueError(f"Two regions describe one weight differently: {weights[weight.id]} and {weight}.")
            users[weight.id].add(index)
    bundles = defaultdict(list)
    for key, weight in weights.items():
        bundles[tuple(sorted(users[key]))].append(weight)
    return bundles


def _shifted(mask: Mask, by: int) -> Mask:
    """Each row moved ``by`` moments later, or earlier if negative."""
    result = np.zeros_like(mask)
    if by > 0:
        result[:, by:] = mask[:, :-by]
    else:
        result[:, :by] = mask[:, -by:]
    return result
