"""A user's Hydra callback, which notes each event."""

import json

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback


class Notes(Callback):
    def __init__(self, path):
        self.path = path

    def _note(self, *event):
        with open(self.path, "a") as file:
            print(json.dumps(event), file=file)

    def on_run_start(self, config, **_):
        self._note("run_start")

    def on_run_end(self, config, **_):
        self._note("run_end")

    def on_multirun_start(self, config, **_):
        self._note("multirun_start")

    def on_multirun_end(self, config, **_):
        self._note("multirun_end")

    def on_job_start(self, config, **_):
        self._note("job_start", config.seed, HydraConfig.get().runtime.output_dir)

    def on_job_end(self, config, job_return, **_):
        self._note("job_end", job_return.return_value["loss"])
