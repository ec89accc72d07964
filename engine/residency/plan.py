"""A plan is plain data: what leaves the device when, and what is fetched ahead.

A wrong plan costs time and never correctness: whatever an operator touches comes back, and ``limit`` is
enforced before each operator, also where the model's control flow has left the plan.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from .trace import Trace

Action = Literal["save", "spill", "drop", "fetch", "replay"]


@dataclass
class Plan:
    """Storages and positions are those of the step's trace."""

    strategy: str
    early: frozenset[int] = frozenset()  # the parameters that are updated in backward
    by_rows: bool = False  # whether row-wise chains run in tiles, so that the trace is the one traced that way
    absent: set[int] = field(default_factory=set)  # persistent storages that are off the device between steps
    on_disk: set[int] = field(default_factory=set)  # storages whose copy is kept on the disk, and not in RAM
    actions: dict[int, list[tuple[Action, int]]] = field(default_factory=dict)  # done before that position
    recorded: set[int] | None = field(default_factory=set)  # positions kept for replay; None: all
    heuristic: str | None = None  # picks what to drop on demand; None: spill instead
    packs_masks: bool = False  # whether a recorded random mask is kept as bits, rather than drawn again
    max_recompute: float = float("inf")
    limit: float = float("inf")  # bytes of resident tensors
    counts_workspace: bool = False  # whether kernels' hidden buffers count against the limit
    spare_room: float = 1.0  # a budget named after this plan's peak allows this many times that peak
    lines: list[str] = field(default_factory=list)  # the plan in words

    def add(self, position: int, action: Action, storage: int) -> None:
        actions = self.actions.setdefault(position, [])
        # What leaves goes first, to make room for what comes back.
        actions.insert(len(actions) if action in ("fetch", "replay") else 0, (action, storage))

    def remove_useless_saves(self, trace: Trace) -> None:
        """Keep only the downloads whose copy is still current when the storage next leaves."""
        count, persistent = len(trace.operators), set(trace.persistent) - trace.deaths.keys()
        spills = defaultdict[int, list[int]](list, {index: [count] for index in self.absent})
        for position, actions in self.actions.items():
            for action, index in actions:
                spills[index] += [position] * (action == "spill")

        def is_useful(position: int, index: int) -> bool:
            def next_of(positions: list[int]) -> float:
                next_step = [later + count for later in positions if index in persistent]
                return min((later for later in (*positions, *next_step) if later >= position), default=math.inf)

            # An action comes before the operator at its position.
            return next_of(spills[index]) < next_of(trace.writers[index]) + 1

        kept = {p: [a for a in actions if a[0] != "save" or is_useful(p, a[1])] for p, actions in self.actions.items()}
        self.actions = {position: actions for position, actions in kept.items() if actions}

    @property
    def step_in_backward(self) -> bool:
        return bool(self.early)

    def records(self, position: int) -> bool:
        """Whether the operator at a position keeps its recipe."""
        return self.recorded is None or position in self.recorded

    @property
    def is_empty(self) -> bool:
        return not (self.absent or self.actions or self.heuristic or self.by_rows)

    @property
    def named(self) -> set[int]:
        """The storages that an action is about."""
        return {index for actions in self.actions.values() for _, index in actions}

    def as_json(self) -> dict[str, Any]:
        return {
            "strategy": self.strategy,
            "description": self.lines,
            "step_in_backward": self.step_in_backward,
            "by_rows": self.by_rows,
            "tensor_limit_bytes": None if self.limit == float("inf") else int(self.limit),
            "heuristic": self.heuristic,
            "packs_masks": self.packs_masks,
            "absent": sorted(self.absent),
            "on_disk": sorted(self.on_disk),
            "actions": {position: self.actions[position] for position in sorted(self.actions)},
            "recorded": "all" if self.recorded is None else sorted(self.recorded),
        }
