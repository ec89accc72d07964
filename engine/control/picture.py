"""plan.png: what a plan keeps on the device over a step, beside plain training."""

from pathlib import Path

from ..planning.simulator import resident_by_kind
from ..residency.trace import Kind
from ..spec.budget import MIB, format_bytes
from ..spec.words import rough_seconds
from .decision import Decision

_LAYERS = (
    ("weights", "C0", (Kind.WEIGHT,)),
    ("optimizer state", "C4", (Kind.STATE,)),
    ("gradients", "C2", (Kind.GRADIENT,)),
    ("activations", "C1", (Kind.ACTIVATION, Kind.INPUT)),
)
_POINTS = 400
# Plain training is drawn whole only if the plan stays this large beside it.
_LEAST_SHARE = 1 / 3


def draw(decision: Decision, floor: int, budget: int | None, job: str, file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    problem, timeline, plain = decision.problem, decision.outcome.timeline, decision.problem.plain.ordinary
    reach = min(max(plain.peak, decision.outcome.peak) + floor, (decision.outcome.peak + floor) / _LEAST_SHARE)
    top = 1.1 * max(reach, budget if budget and budget < 2 * reach else 0)
    unit, unit_name = (2**30, "GiB") if top > 2**32 else (MIB, "MiB")
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()

    positions = _highest_of_each_part(timeline)
    held = resident_by_kind(problem.trace_of(decision.plan), decision.plan, problem.costs, positions)
    layers = [("floor", "0.8", [floor] * len(held))]
    layers += [(name, colour, [sum(at[kind] for kind in kinds) for at in held]) for name, colour, kinds in _LAYERS]
    names, colours, sizes = zip(*(layer for layer in layers if any(layer[2])), strict=True)
    shares = [100 * position / max(len(timeline) - 1, 1) for position in positions]
    axes.stackplot(shares, [[n / unit for n in size] for size in sizes], labels=names, colors=colours, linewidth=0)

    def label(name: str, nbytes: int) -> str:
        return f"{name} ({format_bytes(nbytes)}{', off the chart' * (nbytes > top)})"

    positions = _highest_of_each_part(plain.timeline)
    axes.plot(
        [100 * position / max(len(plain.timeline) - 1, 1) for position in positions],
        [(floor + plain.timeline[position]) / unit for position in positions],
        color="0.3",
        linewidth=1,
        label=label("plain training", floor + plain.peak),
    )
    if budget:
        axes.axhline(budget / unit, color="C3", linestyle="--", label=label("budget", budget))
    axes.set(xlabel="operators of the step (%)", ylabel=f"predicted memory ({unit_name})")
    axes.set(xlim=(0, 100), ylim=(0, top / unit))
    title = (
        f"{job}, strategy={problem.options.name}: "
        f"{rough_seconds(decision.step_seconds)} a step, {decision.slowdown:.2f}x plain training"
    )
    with rc_context({"text.parse_math": False}):  # A model's name may hold dollar signs.
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
        figure.savefig(file, dpi=110)


def _highest_of_each_part(timeline: list[int]) -> list[int]:
    """Positions that are few enough to draw, and keep every peak."""
    width = len(timeline) // _POINTS + 1
    parts = (range(start, min(start + width, len(timeline))) for start in range(0, len(timeline), width))
    return [max(part, key=timeline.__getitem__) for part in parts]
