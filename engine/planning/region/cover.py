"""Choose regions whose absence covers the excess over the aim at every moment: a weighted set cover."""

import numpy as np
from numpy.typing import NDArray

from .timeline import Mask, Timeline

_TINY_SECONDS = 1e-12


class Cover:
    """``lead`` leaves room, where there is any, for each upload to start that many moments early."""

    def __init__(self, timeline: Timeline, aim: int, lead: int = 0) -> None:
        self._timeline = timeline
        self._savings = timeline.savings(lead) if lead else timeline.saved
        self._excess = np.minimum(timeline.all_kept - aim, self._savings.sum(0))
        # A move offloads every user of one bundle, since a shared weight stays while any user does.
        # That frees other bundles too: move m frees bundle b if _frees[m, b].
        self._frees = np.eye(len(timeline.users), dtype=bool)
        self._shared = np.flatnonzero(timeline.users.sum(1) > 1)
        for move in self._shared:
            self._frees[move] = timeline.bundles_of(timeline.users[move])

    def extend(self, regions: Mask, costs: NDArray[np.float64], keep: int | None = None) -> Mask | None:
        """Add the moves that remove the most excess per second. None if that cannot be done and ``keep`` be kept."""
        timeline = self._timeline
        while True:
            gone = timeline.bundles_of(regions)
            excess = self._excess - self._savings[gone].sum(0)
            over = excess > 0
            if not over.any():
                return regions
            savings = self._savings[:, over] * ~gone[:, None]
            savings[self._shared] = _sum_rows(savings, self._frees[self._shared])
            profit = np.minimum(savings, excess[over]).sum(1) / ((self._frees & ~gone) @ costs + _TINY_SECONDS)
            if keep is not None:
                profit[timeline.users[:, keep]] = 0
            if not profit.any():
                return None
            # Far from the aim, one move hardly changes the ranking. Taking several keeps hundreds of regions fast.
            order = np.argsort(-profit, kind="stable")[: np.count_nonzero(profit)]
            far = np.searchsorted(savings.max(1)[order].cumsum(), excess.max() / 4)
            regions = regions | timeline.users[order[: max(1, min(int(far), len(profit) // 16))]].any(0)

    def trim(self, regions: Mask, costs: NDArray[np.float64], spare: int | None = None) -> Mask:
        """Take back every region that is not needed, the dearest first, and ``spare`` last."""
        timeline = self._timeline
        gone = timeline.bundles_of(regions)
        slack = self._savings[gone].sum(0) - self._excess
        order = np.argsort(-((costs * gone) @ timeline.users), kind="stable")
        for region in sorted(order[regions[order]], key=lambda region: region == spare):
            returning = gone & timeline.users[:, region]
            left = slack - self._savings[returning].sum(0)
            if left.min() >= 0:
                gone, slack = gone & ~returning, left
        return timeline.regions_of(gone)


def _sum_rows(matrix: NDArray[np.int64], masks: Mask) -> NDArray[np.int64]:
    return np.array([matrix[mask].sum(0) for mask in masks], np.int64).reshape(len(masks), matrix.shape[1])
