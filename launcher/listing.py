"""What ``launch`` prints when it runs nothing: the help, the options on offer and the config."""

import contextlib
import io
from typing import Any

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.words import suggest

from .config.catalog import ROOT, Catalog
from .config.hydra_settings import folder_key
from .config.settings import GROUPS, Config, flatten
from .jobs.folder import to_yaml
from .request import Request

_FINE_TUNING = (
    *("model=hf", "data=chat", "data=preference", "data=table", "data=text", "data=imagefolder"),
    *("adapter=lora", "adapter=qlora"),
)
HELP = """\
Train any PyTorch model inside a memory budget, to the same weights.

usage: launch [COMMAND] [JOB.yaml] [key=value ...] [flags]
       launch run [key=value ...] [flags] -- SCRIPT [ARGS ...]

commands
  train        train, evaluate and save (the default)
  plan         print the plan, its predicted peak and the minimum budget; train nothing
  verify       check that a strategy gives the losses and weights of strategy=none
  bench        time repeated steps into bench.csv
  eval RUN     score a run's saved weights, or RUN/best, on its validation data or on other data
  predict RUN  answer prompt="TEXT", or write predictions.csv for the rows or images of data.path
  run          run a Python file, -m MODULE or a command, unedited, under the memory keys
  export RUN   write the model as one folder, with its adapter merged in, for llama.cpp or vLLM
  report DIR   rebuild a sweep's table, plot and report.html
  list         the models, data, strategies, optimizers, adapters and job files on offer

main keys (`launch --cfg job` prints all)
  model, data  an option from `launch list`, or your own with --config-dir
  strategy     auto, none, checkpoint, offload, region, dtr or gpipe
  budget       a size (2GiB), a share of plain training's tensors (50%), or auto
  slices       how many slices offload cuts; stages, the same for gpipe
  optimizer    adamw, adamw_8bit, muon, adam, sgd, adascale_sgd or adascale_adam; optimizer.lr, ...
  adapter      none, lora or qlora; adapter.r, ...
  batch_size, microbatches, accumulate, steps, epochs, precision, device, nproc, shard
  param_groups, metrics, eval_every, keep_best, patience, logger
  save_every, resume (a folder, or auto), expect.peak, expect.loss, expect.val_NAME, expect.slowdown

flags
  -m, --multirun     sweep over every combination of key=a,b,c
  --config-dir DIR   your own options, as in DIR/model/mine.yaml
  --cfg job          print the checked config and stop (also hydra, all; -p KEY narrows it)
  --info [TOPIC]     Hydra's search path, defaults list and plugins
  --version

examples
  launch strategy=offload slices=2
  launch model=gpt2 budget=1GiB
  launch model=hf model.name=NAME data=chat data.path=chats.jsonl adapter=lora budget=1GiB
  launch run budget=8GiB -- train.py --lr 1e-4
  launch plan model=tv_resnet50 budget=50%
  launch -m strategy=dtr,region budget=90%,70%,50%
  launch verify job.yaml strategy=dtr budget=50%
  launch --config-dir my_conf model=mine data=mine budget=1GiB

exit codes
  0 done   1 a job failed   2 bad input   3 refused   4 a check failed   128+N stopped by signal N"""


def list_options(catalog: Catalog, only: str | None) -> str:
    groups = [*GROUPS, "job"]
    if only is not None and only not in groups:
        raise ConfigError(f"There is no group {only}.{suggest(only, groups)} The groups are {', '.join(groups)}.")
    sections = []
    for group in [only] if only else groups:
        form = "{}.yaml" if group == "job" else f"{group}={{}}"
        sections.append({form.format(name): text for name, text in catalog.describe(group).items()})
    first = {name: section.pop(name) for name in _FINE_TUNING for section in sections if name in section}
    return "\n\n".join(map(_aligned, filter(None, [first, *sections])))


def _aligned(lines: dict[str, str]) -> str:
    width = max(map(len, lines))
    return "\n".join(f"{name:{width}}  {text}".rstrip() for name, text in lines.items())


def show_config(request: Request, part: str, package: str | None) -> str:
    """The checked config of each job, as YAML documents."""
    configs: list[Any] = [
        ({} if part == "job" else {"hydra": _shown_node(spec.hydra, request)})
        | ({} if part == "hydra" else spec.public_config)
        for spec in request.specs[: 1 if part == "hydra" else None]
    ]
    if package:
        keys = flatten(configs[0])
        if package not in keys:
            raise ConfigError(f"--package {package} is not a key.{suggest(package, keys)}")
        configs = [flatten(config).get(package) for config in configs]
    return "---\n".join(to_yaml(config).removesuffix("...\n") for config in configs).rstrip()


def _shown_node(node: Config, request: Request) -> Config:
    key = folder_key(node)
    return node | {key: node[key] | {"dir": str(request.folder)}}


def show_info(catalog: Catalog, request: Request, topic: str) -> str:
    overrides = request.hydra.hydra.overrides
    with contextlib.redirect_stdout(io.StringIO()) as page:  # Hydra logs it, with a traceback a line to a closed pipe
        catalog.hydra.show_info(topic, ROOT, [*overrides.hydra, *overrides.task])
    return page.getvalue().rstrip()
