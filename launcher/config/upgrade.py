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
    for group, name in (("data", "model_defaults"), ("adapter", "optimizer_defaults")):
        if isinstance(option := config.get(group), dict) and str(option.get("_target_")).startswith("tightfit."):
            config[group] = _with_new_keys({name if key == "suits" else key: value for key, value in option.items()})
    return config


def _with_new_keys(option: Config) -> Config:
    """Those that built-in options have gained, so that the same command is still the same job."""
    if option["_target_"].endswith(".chat.load"):
        return {"label": "label"} | option
    if not option["_target_"].endswith(".text.files"):
        return option
    option = dict.fromkeys(("text", "val_path", "subset", "split", "encoding")) | option
    if str(option.get("path")).endswith(".txt") and option.get("pattern") == "*.txt":  # Today's defaults do the same.
        share = None if option.get("val_fraction") == 0.01 else option.get("val_fraction")
        option |= {"text": "text", "pattern": None, "val_fraction": share}
    return option


def upgraded_arguments(arguments: list[str]) -> list[str]:
    retired = {"tensorboard=true": "logger=tensorboard"}
    retired |= dict.fromkeys(("tensorboard=false", "--run", "-r", "--resolve"), "")
    return [new for word in arguments if (new := retired.get(word.lower(), word))]
