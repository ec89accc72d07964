"""Read the configs and the commands that release 0.1.0 stored in its run and sweep folders."""

from .settings import Config


def upgraded_config(config: Config) -> Config:
    """A whole config of that release has ``tensorboard``, and a ``save_every`` that was null unless it was set."""
    if not {"tensorboard", "save_every", "dry_run"} <= config.keys():
        return config
    config = dict(config)
    if config.pop("tensorboard"):
        config["logger"] = "tensorboard"
    if config["save_every"] is None:
        del config["save_every"]
    return config


def upgraded_arguments(arguments: list[str]) -> list[str]:
    retired = {"tensorboard=true": "logger=tensorboard"}
    retired |= dict.fromkeys(("tensorboard=false", "--run", "-r", "--resolve"), "")
    return [new for word in arguments if (new := retired.get(word.lower(), word))]
