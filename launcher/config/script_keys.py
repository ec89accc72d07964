"""The keys of ``launch run``. The script has its own model, data and loop, so only those about memory apply."""

from tightfit.engine.spec.errors import ConfigError

from .schema import STEERING_KEYS
from .settings import Config, Setting, is_under

# Environment variables for a script's processes: the job, and the LOCAL_RANK of an ancestor that is under the budget.
JOB, PARENT_RANK = "TIGHTFIT_JOB", "TIGHTFIT_PARENT_RANK"
_KEYS = (
    *("budget", "strategy", "slices", "device", "host_budget", "spill_dir", "spill_cache"),
    *("expect.peak", "expect.slowdown", *STEERING_KEYS),
)
# The script takes its own steps.
_OF_THE_STEP = ("strategy.step_in_backward", "strategy.step_on_host", "strategy.save_log")
_INSTEAD = {
    "nproc": "Start several processes with torchrun, as in launch run -- torchrun --nproc-per-node 2 train.py.",
    "threads": "Set OMP_NUM_THREADS instead.",
}


def check_script_keys(settings: list[Setting], config: Config, hydra: Config) -> None:
    """Also those of a job file: no key is ignored."""
    for setting in settings:
        if not _applies(setting.key):
            fix = _INSTEAD.get(setting.key, "Remove it; the script's own arguments go after `--`.")
            raise setting.error(
                f"launch run ignores {setting.key}, since the script has its own model, data and loop. {fix}"
            )
    if config["strategy"]["name"] == "gpipe":
        raise ConfigError("launch run cannot cut a script into the stages of strategy=gpipe. Choose strategy=auto.")
    for key, is_set in {"job.chdir": hydra["job"]["chdir"], "job_logging": "job_logging" in hydra}.items():
        if is_set:
            raise ConfigError(f"launch run leaves a script its own folder and logging, and ignores hydra.{key}.")


def script_config(config: Config, parent: str = "") -> Config:
    """The part of a config that applies."""
    own: Config = {}
    for name, value in config.items():
        if isinstance(value, dict):
            own |= {name: inner} if (inner := script_config(value, f"{parent}{name}.")) else {}
        elif _applies(f"{parent}{name}"):
            own[name] = value
    return own


def _applies(key: str) -> bool:
    return is_under(key, _KEYS) and key not in _OF_THE_STEP
