"""Which of the coming passes a dry run traces."""

from collections.abc import Sequence

_MOST = 3


class Trials:
    """The first pass, and up to two of the largest after it, in their order. Passes are named by their place."""

    def __init__(self, sizes: Sequence[int], per_step: int, done: int, in_order: bool) -> None:
        """``sizes`` ranks the passes' inputs. A step has ``per_step`` passes, and ``done`` have run before these.

        Unless ``in_order``, the largest takes the first one's turn too, since its trace may be the only one needed.
        """
        self._sizes, self._per_step, self._done = sizes, per_step, done
        places = range(len(sizes))
        # Of passes that are as large, the last is the one that was made to have padding, and so an attention mask.
        full = filter(self._is_full, places if in_order else reversed(places))
        self.fullest = max(full, key=sizes.__getitem__, default=places[-1])
        ranked = sorted(places[1:], key=lambda place: (place != self.fullest, -sizes[place]))
        first = 0 if in_order or sizes[0] >= sizes[self.fullest] else self.fullest
        self.todo = [first, *sorted(ranked[: _MOST - 1])]

    def skip_the_like_of(self, place: int, again: bool) -> None:
        """Drop the later passes that would repeat this one's trace. ``again`` keeps one of them all the same."""
        size, fullest = self._sizes[place], self._sizes[self.fullest]
        kept = self.fullest if again or size != fullest else None
        self.todo = [later for later in self.todo if later == kept or self._sizes[later] > max(size, fullest)]

    def number(self, place: int) -> int:
        """From the start of the run, the pass that a trial stands for: a later one, if that is not traced itself."""
        is_alike = place <= self.fullest and self._sizes[place] == self._sizes[self.fullest]
        return self._done + (2 * self._per_step - 1 if is_alike and self.fullest not in self.todo else place)

    def _is_full(self, place: int) -> bool:
        """Past the first step there is optimizer state, and past a step's first pass there are summed gradients."""
        step, within = divmod(self._done + place, self._per_step)
        return step > 0 and (within > 0 or self._per_step == 1)
