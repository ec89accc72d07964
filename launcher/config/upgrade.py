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
    for group, option in config.items():
        if (
            group in ("data", "adapter")
            and isinstance(option, dict)
            and str(option.get("_target_")).startswith("tightfit.")
        ):
            config[group] = _with_new_keys({key: value for key, value in option.items() if key != "suits"})
            if group == "adapter" and "suits" in option:
                config[group]["optimizer_defaults"] = option["suits"]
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


def without_usual_task(flat: Config) -> Config:
    """That release wrote out the task and the context that now are null, and follow the data. Both are one job."""
    data = str(flat.get("data._target_"))
    task = "sequence_classification" if data.endswith(".table.load") else "causal_lm"
    if flat.get("data.task", False) not in (None, task):
        return flat
    context = 512 if data.endswith(".chat.load") else 128
    usual = {"model.task": task, "data.task": task, "model.context": context, "data.length": context}
    return {key: value for key, value in flat.items() if key not in usual or value not in (None, usual[key])}


def upgraded_arguments(arguments: list[str]) -> list[str]:
    retired = {"tensorboard=true": "logger=tensorboard"}
    retired |= dict.fromkeys(("tensorboard=false", "--run", "-r", "--resolve"), "")
    return [new for word in arguments if (new := retired.get(word.lower(), word))]
