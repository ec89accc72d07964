"""A user's own model and data."""

import logging
import os

import torch
from torch import nn


def model(width=8):
    logging.getLogger(__name__).debug("built in %s", os.getcwd())
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))


def data():
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return {"train": dataset, "val": dataset}
