"""Make a job's data and model, and let each know what it needs of the other."""

from typing import Any

from torch import nn

from ..data.info import DataInfo, providing
from ..spec.errors import ConfigError
from ..spec.job import Job


def load_data(job: Job) -> Any:
    """What the data target returns. For saved weights, classes keep the numbers that they were trained with."""
    return job.data()


def assemble(job: Job, info: DataInfo) -> nn.Module:
    """The job's model, fitted to the data's classes, with its adapter."""
    adapt = job.adapter() if job.adapter else None  # first, so that a bad key is found before a long download
    with providing(info):
        model = job.model()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model returned a {type(model).__name__}. Its _target_ must return an nn.Module.")
    # from_pretrained returns a model in eval mode. One that has only parts in it, such as frozen norms, means it.
    if not model.training:
        model.train()
    return adapt(model) if adapt else model
