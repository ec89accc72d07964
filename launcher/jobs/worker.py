"""The job's own process: read an order from the launcher, build the engine's ``Job`` and run it.

Only this process imports torch. It reports its result on a pipe too, since only the first rank writes result.json.
"""

import atexit
import contextlib
import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from tightfit.engine.memory.process import import_torch_lean
from tightfit.engine.spec.budget import parse_budget, parse_size
from tightfit.engine.spec.job import AdaScaleOptions, BenchOptions, Job
from tightfit.engine.spec.options import Hardware, MemoryOptions, Strategy

from ..config.settings import flatten, uses_adascale
from .targets import factory

_PASSED_ON = (
    *("batch_size", "microbatches", "accumulate", "steps", "epochs", "invariant_steps", "workers", "seed"),
    *("shuffle", "threads", "precision", "clip_norm", "nproc", "save_every", "tensorboard"),
)


def build_job(order: dict[str, Any]) -> Job:
    config = order["config"]
    optimizer = dict(config["optimizer"])
    adascale = None
    if uses_adascale(config):
        adascale = AdaScaleOptions(optimizer.pop("scale"), optimizer.pop("smoothing"))
    if "betas" in optimizer:
        optimizer["betas"] = tuple(optimizer["betas"])
    resume = order["folder"] if order["continues"] else config["resume"]
    arguments = flatten({group: config[group] for group in ("model", "data", "optimizer", "scheduler", "loss")})
    return Job(
        command="train" if order["command"] == "verify" else order["command"],
        folder=Path(order["folder"]),
        name=order["name"],
        model=factory("model", config["model"]),
        data=factory("data", config["data"]),
        optimizer=factory("optimizer", optimizer),
        scheduler=factory("scheduler", config["scheduler"]),
        loss=factory("loss", config["loss"]),
        memory=_memory_options(config),
        adascale=adascale,
        resume=resume and Path(resume),
        bench=BenchOptions(config["dry_run"], config["n_reps"], config["n_inputs"], config["optimizer_step"]),
        arguments={key: value for key, value in arguments.items() if not isinstance(value, dict)},
        **{key: config[key] for key in _PASSED_ON},
    )


def _memory_options(config: dict[str, Any]) -> MemoryOptions:
    own: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in config["strategy"].items()
    }
    return MemoryOptions(
        strategy=Strategy(slices=config["slices"], stages=config["stages"], **own),
        budget=parse_budget(config["budget"]),
        device=config["device"],
        host_budget=config["host_budget"] and parse_size(config["host_budget"], "host_budget"),
        spill_dir=config["spill_dir"],
        spill_cache=config["spill_cache"],
        hardware=Hardware(**config["hardware"]),
        local_processes=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def main(order_descriptor: int, report_descriptor: int) -> int:
    # Until the loop takes over there is nothing to save, and no use for a KeyboardInterrupt traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(report_descriptor, False)
    with open(order_descriptor, encoding="utf-8") as pipe:
        order = json.load(pipe)
    import_torch_lean()
    from tightfit.engine.commands.run import run_job

    # Only now, so that a user's `random.py` or `profile.py` cannot shadow what torch imports.
    sys.path.insert(0, os.getcwd())
    result = run_job(build_job(order))
    with open(report_descriptor, "w", encoding="utf-8") as pipe:
        json.dump(asdict(result), pipe)
    return result.exit_code


def leave(code: int) -> NoReturn:
    """Exit without the libraries' destructors, which would page 100 MiB of them back in and so pass the budget."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    leave(main(int(sys.argv[1]), int(sys.argv[2])))
