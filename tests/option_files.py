"""Build models and data from their option files, through the launcher's own composition."""

import pytest
import torch
from hydra.utils import get_object
from torch.utils.data import default_collate

from tightfit.launcher.config.catalog import Catalog
from tightfit.launcher.config.compose import compose
from tightfit.launcher.config.hydra_settings import Place
from tightfit.launcher.config.job_file import find_job_file, read_job_file
from tightfit.launcher.config.overrides import expand, read_overrides


class Options:
    def __init__(self, catalog, *keys, job=None):
        from_file = read_job_file(find_job_file(job, catalog.dirs)) if job else []
        [typed] = expand(read_overrides(list(keys), catalog.loader))
        composed = compose(catalog, from_file, typed, Place())
        assert not composed.unused
        self.config = composed.config

    def build(self, group, *args):
        settings = dict(self.config[group])
        return get_object(settings.pop("_target_"))(*args, **settings)

    def batch(self, size=None):
        train = self.build("data")["train"]
        return default_collate([train[index] for index in range(size or self.config["batch_size"])])

    def loss(self, model, batch):
        if isinstance(batch, dict):
            output = model(**batch)
            return getattr(output, "loss", output)
        return self.build("loss")(model(batch[0]), batch[1])


@pytest.fixture(scope="session")
def options():
    catalog = Catalog([])
    return lambda *keys, job=None: Options(catalog, *keys, job=job)


@pytest.fixture(autouse=True)
def one_seeded_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
