"""Which values are resident, what leaves when room is short, and how an absent value comes back.

The runtime and the simulator both drive this one class, each with its own backend, so a simulation runs
the code that training runs.

Invariant: a live value is resident, or saved on the slow tier, or has a recipe whose inputs all are one of
the three.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from time import perf_counter
from typing import Protocol

from .graph import Recipe, Value
from .heuristics import Candidates
from .plan import Plan

Queue = OrderedDict[Value, None]
# Values that were among the last so many to be used are likely to be used again at once, as a recurrent cell's are.
_RECENT_USES = 48
# Once replays take this share of a pass's time, even a spill to the disk is the better way to make room.
_MOST_REPLAYING = 0.9


class Backend(Protocol):
    """What the ledger's decisions do to the bytes."""

    copies_replays: bool  # whether a replay's result is copied into a live value, and so is there twice

    def shortfall(self, nbytes: int) -> int:
        """How much must leave before the process as a whole can take ``nbytes`` more."""

    def exhausted(self, nbytes: int) -> None:
        """Nothing more can leave, and ``nbytes`` still do not fit. Raise, or let the operator run."""

    def spill_room(self) -> float:
        """The bytes that can still be spilled before the RAM is full, and the disk has to take them."""

    def before_eviction(self) -> None:
        """Room is about to be made on demand: add the values that were only counted so far."""

    def save(self, value: Value) -> None:
        """Start writing the value to the slow tier, and leave it resident."""

    def spill(self, value: Value) -> None:
        """Write the value to the slow tier unless it is ``saved``, and free it."""

    def fetch(self, value: Value) -> None:
        """Start bringing a saved value back."""

    def yet_to_take(self, value: Value) -> int:
        """The bytes that a fetched value takes only when it is waited for."""

    def wait(self, value: Value) -> None:
        """Order what follows after the value's fetch."""

    def drop(self, value: Value) -> None:
        """Free the value without saving it."""

    def replay(self, recipe: Recipe, missing: Sequence[Value], consumed: Sequence[Value]) -> None:
        """Run the recipe to fill ``missing``. Inputs in ``consumed`` may be overwritten; the others may not."""

    def copy(self, value: Value, into: Value) -> None:
        """Give a new dead value a copy of a resident one's contents."""

    def hold(self, value: Value, held: bool) -> None:
        """Keep, or stop keeping, a value alive for the recipes that read it."""

    def forget(self, value: Value) -> None:
        """Release all that a dead value has."""


class Ledger:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # The resident values in the order of their last use: those that the plan keeps on the slow tier, the other
        # persistent ones, and activations and gradients.
        self.streamed, self.persistent, self.transient = Queue(), Queue(), Queue()
        self.candidates: Candidates | None = None
        self.may_recompute = False  # in a pass with no plan, rather than spill to the disk
        self.limit = float("inf")
        self.counts_workspace = False
        self.replay_allowance = float("inf")  # seconds of replay in a pass, past which room is made by spilling
        self.resident_bytes = self.peak_bytes = self.forced_bytes = 0
        self.clock = self.replay_seconds = self.search_seconds = 0.0
        self._recipes: dict[Recipe, None] = {}
        self._order = self._turn = 0
        self._heuristic: str | None = None  # the plan's
        self.has_spilled_on_demand, self._most_spill_room = False, 0.0
        self._recomputing_since: float | None = None

    # Values come and go

    def add(self, value: Value, queue: Queue | None) -> None:
        """Enter a resident value. Without a queue it never leaves."""
        value.queue = queue
        self._arrive(value)

    def requeue(self, value: Value, queue: Queue | None) -> None:
        if value.resident and value.queue is not None:
            del value.queue[value]
        if value.resident and queue is not None:
            queue[value] = None
        value.queue = queue
        if queue is None and self.candidates:
            self.candidates.remove(value)

    def resize(self, value: Value, nbytes: int) -> None:
        self.resident_bytes += nbytes - value.nbytes
        self.peak_bytes = max(self.peak_bytes, self.resident_bytes)
        value.nbytes = nbytes

    def release(self, value: Value) -> None:
        """The last outside reference is gone. The recipe stays while other recipes read the value."""
        value.live = False
        if value.recipe or not value.consumers:
            self._discard(value)
        if value.recipe and not value.consumers:
            self._retire([value.recipe])

    # Around an operator

    def acquire(self, values: Sequence[Value]) -> None:
        """Make the values resident and lock them. If this raises, nothing stays locked."""
        for value in values:
            value.locks += 1
        try:
            for value in values:
                if not value.resident or value.pending:
                    self._restore(value)
        except BaseException:
            self.unlock(values)
            raise

    def unlock(self, values: Iterable[Value]) -> None:
        for value in values:
            value.locks -= 1
            value.used = self.clock
            value.turn = self._turn = self._turn + 1
            if value.resident and value.queue is not None:
                value.queue.move_to_end(value)

    def touch(self, value: Value) -> None:
        """Note the use of a resident value by an operator that needs no room."""
        value.used = self.clock
        value.turn = self._turn = self._turn + 1
        if value.queue is not None:
            value.queue.move_to_end(value)

    def make_room(self, nbytes: int, workspace: int = 0) -> None:
        target = self.limit - nbytes - (workspace if self.counts_workspace else 0)
        if self.resident_bytes > target:
            self._evict_to(target)
        self._relieve(nbytes + workspace)

    def admit(self, nbytes: int) -> None:
        """Make room under the limit for bytes that the process holds already, such as a batch's labels."""
        self._evict_to(self.limit - nbytes)

    def evict(self, nbytes: int) -> None:
        """Free this much, or all that can leave."""
        self._evict_to(self.resident_bytes - nbytes)

    def borrow(self, nbytes: int, workspace: int = 0) -> None:
        """Make room for bytes that are gone again before the next operator, and count them in the peak."""
        self.make_room(nbytes, workspace)
        self.peak_bytes = max(self.peak_bytes, self.resident_bytes + nbytes)

    def replay_workspace(self, recipe: Recipe) -> int:
        copied = sum(value.nbytes for value in recipe.outputs if value.live) if self.backend.copies_replays else 0
        return max(recipe.workspace, copied)

    def finish(self, made: Sequence[Value], written: Sequence[Value], recipe: Recipe | None) -> None:
        """Note what an operator did, and keep its recipe if a replay would give the same bytes."""
        if recipe and all(value.recipe or value not in recipe.inputs for value in written):
            self._record(recipe, made, written)
        else:
            for value in written:
                self.wrote(value)

    def wants_recipes(self) -> bool:
        """Whether a pass with no plan should record its operators from here on, since spilling will not do for long.

        The RAM is left room for what has no recipe: what is resident now, and the gradients to come.
        """
        if self.may_recompute and self._recomputing_since is None:
            room = self.backend.spill_room()
            self._most_spill_room = max(self._most_spill_room, room)
            is_pressed = self.has_spilled_on_demand or 2 * self.resident_bytes > self.limit
            if is_pressed and room < max(2 * self.resident_bytes, self._most_spill_room / 2):
                self._recomputing_since = self.clock
                self.candidates = self.candidates or Candidates("dtr_eq")
        return self._recomputing_since is not None

    def prepare_write(self, value: Value, keep_copy: bool) -> None:
        """Before a locked value changes, see to the recipes that read it, if it has none to make it again.

        They get a copy, or with ``keep_copy`` false they end, once what depends on them is back.
        """
        if value.recipe or not value.consumers:
            return
        if not keep_copy:
            self._cut(list(value.consumers))
            return
        self.make_room(value.nbytes)
        earlier = self._supersede(value)
        self.backend.copy(value, earlier)
        self.add(earlier, None if value.queue is None else self.transient)

    def wrote(self, value: Value) -> None:
        """A value was changed by an operator that is not recorded."""
        value.saved = False
        if value.recipe:
            earlier = self._supersede(value)
            self._note_dropped(earlier)
            if earlier.recipe and not earlier.consumers:
                self._retire([earlier.recipe])

    def follow(self, plan: Plan) -> None:
        """Take a plan's limit and its way of making room on demand. Call between passes."""
        self.limit, self.counts_workspace, self._heuristic = plan.limit, plan.counts_workspace, plan.heuristic
        self.candidates = Candidates(plan.heuristic) if plan.heuristic else None

    def end_pass(self) -> None:
        """Bring back whatever is live and only has a recipe, and end every recipe."""
        self._cut(list(self._recipes))
        if self._recomputing_since is not None and not self._heuristic:
            self.candidates = None
        self.has_spilled_on_demand, self._recomputing_since = False, None
        if self.candidates:
            self.candidates.restart()

    # What a plan asks for

    def save(self, value: Value) -> None:
        """Start writing ahead of a spill."""
        if value.resident and not (value.saved or value.locks) and value.queue is not None:
            self.backend.save(value)
            value.saved = True

    def spill(self, value: Value) -> None:
        if value.resident and not value.locks and value.queue is not None:
            self.backend.spill(value)
            value.saved = True
            self._leave(value)

    def drop(self, value: Value) -> None:
        if not value.recipe or value.saved:
            self.spill(value)
        elif value.resident and not value.locks and value.queue is not None:
            self.backend.drop(value)
            self._leave(value)
            self._note_dropped(value)

    def fetch(self, value: Value) -> None:
        """Start loading ahead of use, if there is room to spare."""
        fits = self.resident_bytes + value.nbytes <= self.limit
        if value.saved and not value.resident and fits and self.backend.shortfall(value.nbytes) <= 0:
            self._load(value)

    def replay(self, value: Value) -> None:
        """Make a dropped value again ahead of its use."""
        if value.dropped and value.recipe and value.live:
            self.acquire([value])
            self.unlock([value])

    def restore_if_room(self, value: Value) -> bool:
        """Have a saved value back if nothing must leave for it, which needs no locks. Says whether it is."""
        if not value.resident:
            self.fetch(value)
        elif value.pending and self.backend.shortfall(self.backend.yet_to_take(value)) > 0:
            return False
        if value.pending:
            self.backend.wait(value)
            value.pending = False
        return value.resident

    # Eviction

    def _relieve(self, nbytes: int) -> None:
        while (short := self.backend.shortfall(nbytes)) > 0:
            before = self.resident_bytes
            self.evict(short)
            if self.resident_bytes == before:
                self.backend.exhausted(nbytes)
                return

    def _evict_to(self, target: float) -> None:
        if self.resident_bytes > target:
            self.backend.before_eviction()
            started = perf_counter()
            while self.resident_bytes > target and self._evict_one():
                pass
            self.search_seconds += perf_counter() - started

    def _evict_one(self) -> bool:
        if victim := _oldest(self.streamed):
            self.spill(victim)
            return True
        may_drop = self.replay_seconds <= self.replay_allowance
        if self._recomputing_since is not None:
            may_drop &= self.replay_seconds <= _MOST_REPLAYING * (self.clock - self._recomputing_since)
            room = self.backend.spill_room()
            victim = self._coldest(lambda value: not value.recipe and (value.saved or value.nbytes <= room))
        if not victim and self.candidates and may_drop and (victim := self.candidates.choose(self.clock)):
            self.drop(victim)
            return True
        if victim := victim or self._coldest(lambda value: True) or _oldest(self.persistent) or _oldest(self.transient):
            self.forced_bytes += victim.nbytes
            self.has_spilled_on_demand = True
            self.spill(victim)
            return True
        return False

    def _coldest(self, may_leave: Callable[[Value], bool]) -> Value | None:
        """Persistent values go first, since their copy stays current. One that was used just now would come back."""
        values, recent = chain(self.persistent, self.transient), self._turn - _RECENT_USES
        return next((value for value in values if value.turn < recent and not value.locks and may_leave(value)), None)

    # Coming back

    def _restore(self, value: Value) -> None:
        if value.dropped:
            self._replay_towards(value)
            return
        if not value.resident:
            self.make_room(value.nbytes)
            self._load(value)
        else:
            self._relieve(self.backend.yet_to_take(value))
        self.backend.wait(value)
        value.pending = False

    def _load(self, value: Value) -> None:
        self.backend.fetch(value)
        value.pending = True
        self._arrive(value)

    def _replay_towards(self, target: Value) -> None:
        """Replay in the first run's order. There is no recursion, so a chain may have any depth."""
        assert target.recipe is not None, "a dropped value has a recipe"
        found, stack = {target.recipe: None}, [target.recipe]
        while stack:
            for value in stack.pop().inputs:
                value.wanted += 1
                if value.dropped and value.recipe and value.recipe not in found:
                    found[value.recipe] = None
                    stack.append(value.recipe)
        todo = sorted(found, key=lambda recipe: -recipe.order)
        try:
            while todo:
                self._replay(todo[-1])
                for value in todo.pop().inputs:
                    value.wanted -= 1
                    if not value.live and value.recipe and value.resident and not self._has_use(value):
                        self._discard(value)
        finally:
            for recipe in todo:
                for value in recipe.inputs:
                    value.wanted -= 1

    def _replay(self, recipe: Recipe) -> None:
        inputs = list(recipe.inputs)
        self.acquire(inputs)
        try:
            overwritten = [inputs[place] for place in recipe.overwrites.values()]
            consumed = [value for value in overwritten if value.wanted == 1 and value.locks == 1 and not value.saved]
            nbytes = sum(value.nbytes for value in recipe.outputs) - sum(value.nbytes for value in consumed)
            self.borrow(nbytes, self.replay_workspace(recipe))
            missing = [value for value in recipe.outputs if value.dropped and (value.live or value.wanted)]
            self.backend.replay(recipe, missing, consumed)
            self.clock += recipe.seconds
            self.replay_seconds += recipe.seconds
            for value in consumed:
                self._discard(value)
            for value in missing:
                self._arrive(value)
        finally:
            self.unlock(inputs)

    def _has_use(self, value: Value) -> bool:
        """Whether a dead value that a replay made is worth keeping: another replay will read it.

        Without a heuristic to drop it again it is not kept for later, since a plan has no room for it.
        """
        if value.wanted or value.locks:
            return True
        readers = value.consumers if self.candidates else ()
        return any(output.live and output.dropped for recipe in readers for output in recipe.outputs)

    # Bookkeeping

    def _arrive(self, value: Value) -> None:
        value.resident = True
        value.used = self.clock
        value.turn = self._turn = self._turn + 1
        self.resident_bytes += value.nbytes
        if self.resident_bytes > self.peak_bytes:
            self.peak_bytes = self.resident_bytes
        if value.queue is not None:
            value.queue[value] = None
        if value.recipe:
            self._offer(value)

    def _offer(self, value: Value) -> None:
        if self.candidates:
            self.candidates.note_restored(value)
            if value.queue is not None:
                self.candidates.add(value)

    def _leave(self, value: Value) -> None:
        value.resident = value.pending = False
        self.resident_bytes -= value.nbytes
        if value.queue is not None:
            del value.queue[value]
        if self.candidates:
            self.candidates.remove(value)

    def _discard(self, value: Value) -> None:
        is_missed = value.consumers and not value.dropped
        self.backend.forget(value)
        value.saved = False
        if value.resident:
            self._leave(value)
        if is_missed:
            self._note_dropped(value)

    def _note_dropped(self, value: Value) -> None:
        if self.candidates and value.recipe:
            self.candidates.note_dropped(value)

    def _record(self, recipe: Recipe, made: Sequence[Value], written: Sequence[Value]) -> None:
        self._order += 1
        recipe.order = self._order
        self._recipes[recipe] = None
        for value in recipe.inputs:
            if not (value.recipe or value.consumers):
                self.backend.hold(value, True)
            value.consumers[recipe] = None
        for place, value in enumerate(written, len(made)):
            if value in recipe.inputs:
                recipe.overwrites[place] = recipe.inputs.index(value)
            self.wrote(value)
        recipe.outputs = [*made, *written]
        for value in recipe.outputs:
            value.recipe = recipe
            self._offer(value)

    def _supersede(self, value: Value) -> Value:
        """Hand a value's place in the graph to a new dead value, which stands for its earlier contents."""
        earlier = Value(value.nbytes)
        earlier.live, earlier.queue = False, None if value.queue is None else self.transient
        earlier.recipe, earlier.consumers = value.recipe, value.consumers
        for recipe in value.consumers:
            recipe.inputs[recipe.inputs.index(value)] = earlier
        if value.recipe:
            value.recipe.outputs[value.recipe.outputs.index(value)] = earlier
        else:
            self.backend.hold(value, False)
        if self.candidates:
            self.candidates.remove(value)
        value.recipe, value.consumers = None, {}
        return earlier

    def _retire(self, recipes: list[Recipe]) -> None:
        """End the recipes whose outputs nothing can ask for, and in turn those that only they read."""
        while recipes:
            recipe = recipes.pop()
            if recipe in self._recipes and not any(value.live or value.consumers for value in recipe.outputs):
                recipes += self._unlink(recipe)

    def _cut(self, recipes: list[Recipe]) -> None:
        """End recipes that can no longer run, and those that read what only these could make."""
        doomed = dict.fromkeys(recipes)
        while recipes:
            for value in recipes.pop().outputs:
                if not value.live:
                    recipes += [reader for reader in value.consumers if reader not in doomed]
                    doomed.update(value.consumers)
        for recipe in sorted(doomed, key=lambda recipe: -recipe.order):
            for value in recipe.outputs:
                if value.live and value.dropped and value.recipe:
                    self.acquire([value])
                    self.unlock([value])
                if value.live:
                    self._orphan(value)
        orphaned = [earlier for recipe in doomed if recipe in self._recipes for earlier in self._unlink(recipe)]
        self._retire(orphaned)

    def _orphan(self, value: Value) -> None:
        if self.candidates:
            self.candidates.remove(value)
            self.candidates.note_restored(value)
        value.recipe = None
        if value.live and value.consumers:
            self.backend.hold(value, True)

    def _unlink(self, recipe: Recipe) -> list[Recipe]:
        """Take a recipe out of the graph, and return those that may have lost their last reader."""
        del self._recipes[recipe]
        for value in recipe.outputs:
            if not value.live:
                self._discard(value)
                self._orphan(value)
        earlier = []
        for value in recipe.inputs:
            del value.consumers[recipe]
            if value.consumers:
                continue
            if value.recipe:
                earlier.append(value.recipe)
            if not value.live:
                self._discard(value)
            elif not value.recipe:
                self.backend.hold(value, False)
        return earlier


def _oldest(queue: Queue) -> Value | None:
    return next((value for value in queue if not value.locks), None)
