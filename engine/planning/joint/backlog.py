"""What the link must have under way at each operator if no kernel is to wait for it, and how long it is idle.

Downloads start as early as they can and uploads as late. A tensor holds all of its memory from its place in the queue
of downloads to its last byte, and again from the first byte of its upload. Steps follow one another, so a queue that
is not empty at the end of a step carries over.
"""

import numpy as np

from ..profile import Floats, Integers
from .layout import Layout


class Backlog:
    def __init__(self, layout: Layout, seconds: Floats, waits: Floats) -> None:
        """Each operator takes its ``seconds``, after kernels have stood still for its ``waits``."""
        self._count, self.costs = layout.count, layout.costs.slowed_by_disk(layout.stored.max())
        up, down, ends = self.costs.upload, self.costs.download, np.cumsum(seconds + waits)
        starts = ends - seconds
        # How far the uploads that are due by each operator are ahead of the clock; at most, from there on.
        due = np.cumsum(layout.uploads)
        ahead, self._upload_lap = due / up - starts, due[-1] / up - ends[-1]
        self._ahead = np.maximum(np.maximum.accumulate(ahead[::-1])[::-1], ahead.max() + self._upload_lap)
        self._ahead_next = np.append(self._ahead[1:], self._ahead[0] + self._upload_lap)
        self._uploaded = np.maximum((self._ahead_next + ends) * up - 1, due)
        self._begun = _whole(self._uploaded, due[layout.uploads > 0], upwards=True)
        self.arrived: Floats = self._begun - due
        # How far the clock is ahead of the downloads that could start before each operator; at most, up to there.
        released = np.cumsum(layout.downloads)
        slack = starts - waits - (released - layout.downloads) / down
        self._download_lap = ends[-1] - released[-1] / down
        self._slack = np.maximum(np.maximum.accumulate(slack), slack.max() - self._download_lap)
        self._downloaded = np.minimum((starts - self._slack) * down + 1, released)
        self._totals = due[layout.uploads > 0], released[layout.downloads > 0]
        self.leaving: Floats = released - _whole(self._downloaded, self._totals[1], upwards=False)

    def idle_until(self, position: int, stops: Integers) -> Floats:
        """Seconds that uploads leave idle after an operator and before each of ``stops``."""
        later = self._ahead[stops % self._count] + self._upload_lap * (stops >= self._count)
        return np.maximum(self._ahead_next[position] - later, 0)

    def idle_since(self, starts: Integers, position: int) -> Floats:
        """Seconds that downloads leave idle from each of ``starts`` to an operator."""
        earlier = self._slack[starts % self._count] - self._download_lap * (starts < 0)
        return np.maximum(self._slack[position] - earlier, 0)

    def wait_after(self, positions: Integers, nbytes: Floats) -> Floats:
        """How long kernels must wait after each operator, for so many bytes of uploads to start only then."""
        kept = _whole(self._begun[positions] - nbytes, self._totals[0], upwards=False)
        return (self._uploaded[positions] - kept + 2) / self.costs.upload

    def wait_before(self, positions: Integers, nbytes: Floats) -> Floats:
        """How long kernels must wait before each operator, for so many more bytes to have left."""
        done = self._downloaded[positions]
        wanted = _whole(_whole(done, self._totals[1], upwards=False) + nbytes, self._totals[1], upwards=True)
        return (wanted - done + 2) / self.costs.download


def _whole(nbytes: Floats, totals: Integers, upwards: bool) -> Floats:
    """Round running totals of bytes to the end of a copy. ``totals`` has those ends for one step of many alike."""
    if not len(totals):
        return np.zeros_like(nbytes)
    ends = np.concatenate([[0], totals])
    before = np.floor(nbytes / ends[-1]) * ends[-1]
    places = np.searchsorted(ends, nbytes - before, "left" if upwards else "right") - (not upwards)
    return before + ends[np.clip(places, 0, len(totals))]
