"""The values that a pass works on, and the recipes that can make them again."""

from typing import Any


class Value:
    """The contents of one storage. An in-place write moves the earlier contents to a dead value of their own."""

    __slots__ = (
        "component",
        "consumers",
        "live",
        "locks",
        "nbytes",
        "payload",
        "pending",
        "place",
        "queue",
        "recipe",
        "resident",
        "saved",
        "to_disk",
        "turn",
        "used",
        "wanted",
    )

    def __init__(self, nbytes: int, payload: Any = None) -> None:
        self.nbytes = nbytes
        self.payload = payload  # the backend's own
        self.live = True  # something outside the ledger refers to it
        self.resident = False
        self.saved = False  # the slow tier's copy is current
        self.to_disk = False  # the plan wants that copy on the disk, though RAM may have room for it now
        self.pending = False  # fetched ahead, and not yet waited for
        self.locks = 0
        self.wanted = 0  # replays under way that have yet to read it
        self.used = 0.0  # the ledger's clock at its last use
        self.turn = 0  # and the number of that use, since not every operator is timed
        self.recipe: Recipe | None = None
        self.consumers: dict[Recipe, None] = {}
        self.queue: Any = None  # where it waits to be spilled; None if it never leaves
        self.place = -1  # among the candidates to drop
        self.component: Any = None

    @property
    def dropped(self) -> bool:
        """Whether only a replay can bring it back."""
        return not (self.resident or self.saved)


class Recipe:
    """An operator call. ``overwrites`` maps the place of an output to the place of the input it is written over."""

    __slots__ = ("call", "inputs", "order", "outputs", "overwrites", "seconds", "workspace")

    def __init__(self, inputs: list[Value], call: Any = None, workspace: int = 0) -> None:
        self.inputs = inputs
        self.outputs: list[Value] = []
        self.overwrites: dict[int, int] = {}
        self.call = call
        self.workspace = workspace
        self.seconds = 0.0
        self.order = 0
