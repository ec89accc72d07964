"""Training scripts as people write them. Each takes ``block``, which gives the context for its model, and returns
all that it computed."""

import copy

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH, STEPS = 64, 6


def net(outputs=4, depth=8, bias=True):
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH, bias), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth)]
    return nn.Sequential(*blocks, nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, outputs))


def batches(count=STEPS, rows=64):
    for number in range(count):
        size = rows(number) if callable(rows) else rows
        yield torch.randn(size, WIDTH), torch.randint(4, (size,))


def everything(model, *optimizers, **more):
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    gradients = [weight.grad for weight in model.parameters()]
    return {"model": model.state_dict(), "states": states, "gradients": gradients, "rng": torch.get_rng_state(), **more}


def scaled_and_clipped(block):
    model, norms = net(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, schedule = torch.amp.GradScaler("cpu"), torch.optim.lr_scheduler.StepLR(optimizer, 2)
    with block(model):
        for number, (x, y) in enumerate(batches()):
            loss = F.cross_entropy(model(x), y) * (1e38 if number == 3 else 1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05).nan_to_num())
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
    return everything(model, optimizer, norms=norms, scale=scaler.get_scale())


def accumulated(block):
    model = net()
    with block(model):
        optimizer = torch.optim.Adam(model.parameters(), amsgrad=True, foreach=True)
        for number, (x, y) in enumerate(batches(12), 1):
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            (loss / 3).backward()
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return everything(model, optimizer)


def cleared_before_backward(block):
    model, losses = net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
    with block(model):
        for number, (x, y) in enumerate(batches(8)):
            loss = F.cross_entropy(model(x), y)
            losses.append(loss.item())
            optimizer.zero_grad(set_to_none=number < 4)
            loss.backward()
            optimizer.step()
    return everything(model, optimizer, losses=losses)


def gan(block):
    pair = nn.ModuleList([net(WIDTH, 5), net(1, 5)])
    maker, critic = pair
    optimizers = torch.optim.Adam(maker.parameters()), torch.optim.RMSprop(critic.parameters())
    with block(pair):
        for real, _ in batches():
            made = maker(torch.randn_like(real))
            optimizers[1].zero_grad()
            score = critic(real.requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
            (F.softplus(critic(made.detach())) + F.softplus(-score) + slope.square().mean()).mean().backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            F.softplus(-critic(made)).mean().backward()
            optimizers[0].step()
    return everything(pair, *optimizers)


def muon_beside_adamw(block):
    model = net()
    optimizers = [
        kind([weight for weight in model.parameters() if (weight.dim() == 2) == (kind is torch.optim.Muon)])
        for kind in (torch.optim.Muon, torch.optim.AdamW)
    ]
    with block(model):
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return everything(model, *optimizers)


def with_closure(block, kind=torch.optim.AdamW):
    model = net()
    optimizer = kind(model.parameters())
    with block(model):
        for x, y in batches():

            def closure(x=x, y=y):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                return loss

            optimizer.step(closure)
    return everything(model, optimizer)


def validated_and_averaged(block):
    model, scores = net(), []
    optimizer = torch.optim.AdamW(model.parameters())
    with block(model):
        average = copy.deepcopy(model).eval()
        for number, (x, y) in enumerate(batches(8, rows=lambda number: 64 + 7 * (number % 3))):
            F.cross_entropy(model.train()(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
            with (torch.no_grad, torch.inference_mode, torch.enable_grad)[number % 3]():
                scores.append(F.cross_entropy(model.eval()(x) + average(x), y).item())
    return everything(model, optimizer, scores=scores, average=average.state_dict())


def changing_its_course(block):
    """Skips a layer now and then, recomputes by itself, and unfreezes a layer on the way."""
    model = net()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adagrad(model.parameters())
    with block(model):
        for number, (x, y) in enumerate(batches(12)):
            model[0].requires_grad_(number > 7)
            hidden = model[1](model[0](x))
            for layer in model[2 + (number in (4, 5, 6)) :]:
                hidden = (
                    checkpoint(layer, hidden, use_reentrant=layer is model[4]) if layer in model[3:5] else layer(hidden)
                )
            F.cross_entropy(hidden, y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return everything(model, optimizer)


def updated_in_backward(block):
    model = net()
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    with block(model):
        for x, y in batches():
            F.cross_entropy(model(x), y).backward()
    return everything(model, *optimizers.values())


def updated_by_hand(block):
    model = net()
    with block(model):
        for x, y in batches():
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for weight in model.parameters():
                weight.data = weight.data - 0.1 * weight.grad
    return everything(model)


def differentiated_by_hand(block):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with block(model):
        for x, y in batches():
            loss = F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)
            for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
                weight.grad = gradient
            optimizer.step()
    return everything(model)


def saved_and_resumed(block, folder):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    with block(model):
        for number, (x, y) in enumerate(batches(9)):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if number == 3:
                safetensors.torch.save_file(model.state_dict(), folder / "weights", {"step": "3"})
                torch.save(optimizer.state_dict(), folder / "optimizer")
            if number == 5:
                model.load_state_dict(safetensors.torch.load_file(folder / "weights"))
                optimizer.load_state_dict(torch.load(folder / "optimizer"))
    return everything(model, optimizer, file=list((folder / "weights").read_bytes()[:4096]))
