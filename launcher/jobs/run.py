"""Carry out one order from start to end: run it, compare it and hold it to its gates."""

from dataclasses import replace

from tightfit.engine.spec.paths import checkpoints_of
from tightfit.engine.spec.result import Result

from ..config.clashes import under_torchrun
from ..config.settings import AUTO
from .baseline import measure_baseline, share_as_baseline
from .callbacks import Hooks
from .console import say
from .folder import begin, is_recorded, result_of, save_result
from .gates import CHECK_FAILED, Check, check_gates, slowdown
from .order import Order
from .signals import Stop
from .supervisor import supervise
from .verify import compare, verdict

_UNCHECKED = "The run has not been compared with plain training: that is still going, or its launcher was killed."


def run_order(order: Order, stop: Stop, hooks: Hooks | None) -> Result:
    """``hooks`` is None in the launchers of torchrun's later ranks, which only run their process."""
    if order.command == "train" and (order.sweep_folder is not None or order.config["resume"] == AUTO):
        # Every rank's launcher comes to the same answer: the first changes nothing that the answer rests on.
        earlier = result_of(order) if is_recorded(order) else None
        if earlier is not None and earlier.exit_code in (0, CHECK_FAILED):
            say(f"The job in {order.folder} is finished: {earlier.error or earlier.status}")
            return earlier
        order = replace(order, continues=bool(checkpoints_of(order.folder)))
    if hooks is None:
        return supervise(order, stop)
    begin(order)
    return hooks.around_job(order, lambda: _run(order, stop))


def _run(order: Order, stop: Stop) -> Result:
    if order.command == "verify":
        say(f"Training under strategy={order.strategy}, then under strategy=none.", order.folder)
    result = supervise(order, stop, quiet=order.command == "verify")
    if result.status == "ok":
        if order.command == "verify" or _needs_baseline(order):  # a kill in the second run must not leave it `ok`
            save_result(order.folder, replace(result, status="interrupted", exit_code=1, error=_UNCHECKED))
        result = _judge(order, result, stop)
    save_result(order.folder, result)
    return result


def _judge(order: Order, result: Result, stop: Stop) -> Result:
    checks: list[Check] = []
    plain = None
    if order.command == "verify":
        plain_order = order.plain(order.folder / "baseline")
        begin(plain_order)
        plain = supervise(plain_order, stop, quiet=True)
        if plain.status != "ok":
            message = f"Nothing was compared: the run under strategy=none ended as {plain.status}. {plain.error}"
            say(f"error: {message.partition('. ')[0]}.", order.folder, error=True)
            return replace(result, status=plain.status, exit_code=plain.exit_code, error=message)
        checks += compare(order, result, plain_order.folder, plain)
    elif _needs_baseline(order):
        share_as_baseline(order, result)
        plain = result if order.is_plain else measure_baseline(order, stop)
        if plain.status == "interrupted":
            return replace(result, status=plain.status, exit_code=plain.exit_code, error=plain.error)
        if not order.is_plain and plain.step_seconds and (factor := slowdown(result, plain)):
            say(f"slowdown: {factor:.2f}x plain training's median of {plain.step_seconds * 1000:.1f} ms", order.folder)
    checks += check_gates(order, result, plain)
    for check in checks:
        say(str(check), order.folder)
    failed = [f"{check.name}: {check.detail}" for check in checks if not check.passed]
    if order.command == "verify":
        say(verdict(order, checks, result), order.folder)
    return replace(result, status="failed", exit_code=CHECK_FAILED, error=". ".join(failed)) if failed else result


def _needs_baseline(order: Order) -> bool:
    benchmark = order.command == "bench" and order.config["baseline"] and not under_torchrun()
    return benchmark or order.config["expect"]["slowdown"] is not None
