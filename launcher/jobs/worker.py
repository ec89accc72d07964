"""The job's own process: read a job spec from the launcher, build the engine's ``Job`` and run it.

Only this process imports torch. It reports its result on a pipe too, since only the first rank writes result.json.
"""

import atexit
import contextlib
import gc
import hashlib
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from tightfit.engine.memory.process import import_torch_lean
from tightfit.engine.spec import environment
from tightfit.engine.spec.checks import metric_name
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.job import AdaScaleOptions, BenchOptions, Generation, Job
from tightfit.engine.spec.keys import from_config
from tightfit.engine.spec.paths import AUTO
from tightfit.engine.spec.progress import announce_stages, stage
from tightfit.engine.spec.result import Result

from ..config.schema import memory_options
from ..config.settings import flatten, overlaid, uses_adascale
from ..config.upgrade import without_usual_task
from .console import LOG
from .inputs import Inputs
from .targets import factory

_TRAINED_WITH = ("model", "data", "optimizer", "scheduler", "loss", "adapter", "param_groups")
_CHANGE_RESULT = (*_TRAINED_WITH, "seed", "shuffle", "microbatches", "precision", "compile", "clip_norm")


def build_job(spec: dict[str, Any], inputs: Inputs) -> Job:
    config = spec["config"]
    optimizer = dict(config["optimizer"])
    adascale = None
    if uses_adascale(config):
        adascale = AdaScaleOptions(optimizer.pop("scale"), optimizer.pop("smoothing"))
    if "betas" in optimizer:
        optimizer["betas"] = tuple(optimizer["betas"])
    resume = spec["folder"] if spec["continues"] else config["resume"] if config["resume"] != AUTO else None
    public, values = overlaid(config, spec["templates"]), flatten(config)
    arguments = without_usual_task(flatten({key: public[key] for key in _TRAINED_WITH}))
    templates = flatten({key: written for key, written in spec["templates"].items() if key in _CHANGE_RESULT})
    return from_config(
        Job,
        config,
        command="train" if spec["command"] == "verify" else spec["command"],
        folder=Path(spec["folder"]),
        name=spec["name"],
        model=inputs.watching(factory("model", config["model"]), config["model"]),
        data=inputs.watching(factory("data", config["data"]), config["data"]),
        optimizer=factory("optimizer", optimizer),
        scheduler=factory("scheduler", config["scheduler"]),
        loss=factory("loss", config["loss"]),
        adapter=config["adapter"]["_target_"] and factory("adapter", config["adapter"]),
        metrics={metric_name(metric): _metric_factory(metric) for metric in config["metrics"]},
        config=public,
        from_environment={key: _digest(values[key]) for key, text in templates.items() if not isinstance(text, dict)},
        weights=spec["weights"] and Path(spec["weights"]),
        prompt=spec.get("prompt"),
        generation=from_config(Generation, config["generation"]),
        memory=memory_options(config, spec["command"]),
        adascale=adascale,
        resume=resume and Path(resume),
        bench=from_config(BenchOptions, config),
        arguments={key: value for key, value in arguments.items() if not isinstance(value, dict)},
    )


def _digest(value: Any) -> str:
    """Enough bits to notice a change, and too few to guess the value from."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:3]


def _metric_factory(metric: str | dict[str, Any]) -> Callable[[], Any] | None:
    if isinstance(metric, str):
        return None
    return factory(f"metrics.{metric['name']}", {key: value for key, value in metric.items() if key != "name"})


def _follow_hydra(hydra: dict[str, Any], folder: Path) -> None:
    """``hydra.job.chdir``, and Python's logging where ``hydra.job_logging`` or ``hydra.verbose`` was changed."""
    if hydra["job"]["chdir"]:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    settings, verbose = hydra.get("job_logging"), hydra["verbose"]
    if settings and settings.get("root") is not None:
        from logging.config import dictConfig

        for name, handler in settings.get("handlers", {}).items():
            if handler.get("filename") == str(folder / LOG):  # the launcher copies the console there
                settings["handlers"][name] = {"class": "logging.NullHandler"}
        try:
            dictConfig(settings)
        except ValueError as error:
            raise ConfigError(f"hydra.job_logging cannot be set up: {error}: {error.__cause__}.") from None
    for name in verbose if isinstance(verbose, list) else filter(None, [verbose]):
        logging.getLogger(None if name is True else name).setLevel(logging.DEBUG)


def _intent(spec: dict[str, Any]) -> str:
    """Such as ``train: gpt2 with lora, on chats.jsonl``."""
    if spec["command"] == "export":
        return f"export: {spec['weights']}"
    config = overlaid(spec["config"], spec["templates"])
    adapter = config["adapter"]["_target_"]
    data = "a prompt" if spec.get("prompt") else config["data"].get("path") or config["data"].get("root")
    model = config["model"].get("name") if config["model"]["_target_"].endswith(".hf.load") else None
    return (
        f"{spec['command']}: {model or spec['name']}"
        + (f" with {adapter.rpartition('.')[2]}" if adapter else "")
        + (f", on {data}" if data else "")
    )


def main(spec_descriptor: int, report_descriptor: int) -> int:
    # Until the loop takes over there is nothing to save, and no use for a KeyboardInterrupt traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(report_descriptor, False)
    with open(spec_descriptor, encoding="utf-8") as pipe:
        spec = json.load(pipe)
    environment.note(*spec["concealed"])
    if os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ:
        sys.stdout.write(f"{_intent(spec)}\n")
        announce_stages()
    with stage("Importing PyTorch", only_if_slow=True):
        # What the imports make lives as long as the process. Each full collection would walk it, and a fork copy it.
        gc.disable()
        import_torch_lean()
        from tightfit.engine.commands.run import run_job

        gc.collect()
        gc.freeze()
        gc.enable()

    # Only now, so that a user's `random.py` or `profile.py` cannot shadow what torch imports.
    sys.path.insert(0, os.getcwd())
    try:
        _follow_hydra(spec["hydra"], Path(spec["folder"]))
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        result = Result(error=str(error), exit_code=error.exit_code)
    else:
        inputs = Inputs(Path(spec["folder"]), Path(spec["cwd"]))
        result = run_job(build_job(spec, inputs))
        inputs.finish()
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
