"""Train a model for a few steps in this process: with a plain PyTorch loop, or under a strategy."""

import itertools
from contextlib import closing
from dataclasses import dataclass

import hard_models
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from tightfit.engine.control.controller import Controller
from tightfit.engine.control.dry_run import Work
from tightfit.engine.planning.step import StepShape
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.options import MemoryOptions, Strategy


@dataclass
class Trained:
    losses: list
    state: dict
    tensor_peak: int = 0
    controller: Controller | None = None


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3, fused=True)


def hard_case(name, steps=3, batch_size=8):
    data = getattr(hard_models, f"{name}_data")()
    loader = DataLoader(data, batch_size, collate_fn=getattr(data, "collate_fn", None))
    return getattr(hard_models, f"{name}_model"), list(itertools.islice(loader, steps))


def loss_of(model, batch, device="cpu", autocast=None):
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
    with torch.autocast(torch.device(device).type, autocast, enabled=autocast is not None):
        if not isinstance(batch, dict):
            return F.cross_entropy(model(batch[0]), batch[1])
        output = model(**batch)
    if isinstance(output, torch.Tensor):
        return output
    return output["loss"] if isinstance(output, dict) else output.loss


def train_plain(build, batches, optimizer=sgd, passes=1, clip=None, device="cpu", autocast=None):
    torch.manual_seed(0)
    model = build().to(device)
    stepper, losses = optimizer([p for p in model.parameters() if p.requires_grad]), []
    for number, batch in enumerate(batches, 1):
        loss = loss_of(model, batch, device, autocast)
        loss.backward()
        losses.append(loss.item())
        for weight in model.parameters():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        if number % passes == 0:
            _clip(model, clip)
            stepper.step()
            stepper.zero_grad()
    return Trained(losses, {name: tensor.cpu() for name, tensor in model.state_dict().items()})


def train_fitted(build, batches, strategy, budget="auto", optimizer=sgd, passes=1, clip=None, device="cpu", **more):
    autocast, backend = more.pop("autocast", None), more.pop("backend", None)
    has_dry_run = more.pop("dry_run", True)
    memory = {key: more.pop(key) for key in ("spill_dir", "spill_cache", "host_budget") if key in more}
    options = MemoryOptions(Strategy(strategy, **more), parse_budget(budget), device, **memory)
    with closing(Controller(options, device=backend)) as controller:
        torch.manual_seed(0)
        model = controller.build(build)
        controller.initialize(model, lambda: loss_of(model, batches[0], device, autocast))
        trained = [p for p in model.parameters() if p.requires_grad]
        controller.attach(model, optimizer(trained), StepShape(passes, whole_gradients=clip is not None))
        forwards = [lambda batch=batch: loss_of(model, batch, device, autocast) for batch in batches]
        if has_dry_run:
            controller.plan(Work(forwards[:3]))
        losses = []
        for number, forward in enumerate(forwards, 1):
            losses.append(controller.backward(forward, last=number % passes == 0).item())
            if number % passes == 0:
                with controller.managed():
                    _clip(model, clip)
                controller.step()
                controller.check()
        peak = controller.report.usage().tensor_peak_bytes
        with controller.managed():
            state = {name: torch.from_numpy(_copy_out(tensor)) for name, tensor in model.state_dict().items()}
        return Trained(losses, state, peak, controller)


def _copy_out(tensor):
    return tensor.to("cpu", copy=True).numpy().copy()


def _clip(model, limit):
    for weight in model.parameters() if limit else ():
        if weight.grad is not None:
            weight.grad.clamp_(-limit, limit)


def assert_identical(ours, theirs):
    assert ours.losses == theirs.losses
    assert ours.state.keys() == theirs.state.keys()
    assert [name for name, tensor in theirs.state.items() if not torch.equal(ours.state[name], tensor)] == []
