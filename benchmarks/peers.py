"""One run of a plain PyTorch loop, alone or with another way to save memory. frontier.py starts it."""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import workloads
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in workloads.BLOCKS]


def with_fsdp(model: nn.Module, device: torch.device, folder: Path) -> nn.Module:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    torch.cuda.set_device(device.index or 0)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl", init_method=(folder / "rendezvous").resolve().as_uri(), rank=0, world_size=1
    )
    for module in (*blocks_of(model), model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    return model


def with_fairscale(model: nn.Module, device: torch.device) -> nn.Module:
    from fairscale.experimental.nn.offload import OffloadModel

    if not isinstance(model, nn.Sequential):
        raise TypeError("OffloadModel takes only an nn.Sequential")
    return OffloadModel(model, device, torch.device("cpu"), num_slices=3, checkpoint_activation=True)


def keep_products(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Selective checkpointing as it is usually set up: products and attention are kept, and the rest is recomputed."""
    name = str(operator)
    is_costly = name.startswith(("aten.mm.", "aten.addmm.", "aten.convolution.")) or "scaled_dot_product" in name
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def prepare(model: nn.Module, peer: str, device: torch.device, folder: Path) -> nn.Module:
    """The module to call. A peer is a name, with its setting after a colon."""
    kind, _, setting = peer.partition(":")
    if kind == "fsdp":
        return with_fsdp(model, device, folder)
    if kind == "fairscale":
        return with_fairscale(model, device)
    model.to(device)
    if kind == "checkpoint":
        for block in blocks_of(model)[:: int(setting)]:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    elif kind == "selective":
        contexts = partial(create_selective_checkpoint_contexts, keep_products)
        for block in blocks_of(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    elif kind == "compile":
        from tightfit.engine.compat.memory import set_compiler_memory_budget

        set_compiler_memory_budget(float(setting))
        model.compile()
    elif kind not in ("plain", "save_on_cpu", "fit"):
        raise ValueError(f"{peer} is not a peer")
    return model


def loss_of(model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    if isinstance(batch, dict):
        return model(**{key: value.to(device) for key, value in batch.items()}).loss
    return nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))


def digest(model: nn.Module) -> str:
    """Of every weight and buffer, copied a little at a time so that the peak does not move."""
    total = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        for piece in local.reshape(-1).split(2**18):
            total.update(piece.to("cpu", copy=True).numpy())
    return total.hexdigest()


def fitting(model: nn.Module, optimizer: torch.optim.Optimizer, peer: str) -> contextlib.AbstractContextManager[Any]:
    kind, _, share = peer.partition(":")
    if kind != "fit":
        return contextlib.nullcontext()
    from tightfit.engine import fit

    return fit(model, optimizer, f"{share}%")


def train(args: argparse.Namespace) -> str:
    device = torch.device(args.device)
    torch.set_num_threads(args.threads)
    loader = DataLoader(workloads.build_data(args.workload), args.batch_size)
    torch.manual_seed(0)
    # A model that is offloaded is never whole on the GPU, which the meter would see.
    model = workloads.build_model(args.workload, "cpu" if args.peer in ("fsdp", "fairscale") else args.device)
    runner = prepare(model, args.peer, device, args.out)
    trained = [weight for weight in runner.parameters() if weight.requires_grad]
    if args.optimizer == "sgd":
        optimizer = torch.optim.SGD(trained, args.lr, momentum=0.9)
    else:
        # Fused, as launch's is: a faster optimizer is no merit of a memory strategy.
        optimizer = torch.optim.AdamW(trained, args.lr, fused=True)
    saving = partial(torch.autograd.graph.save_on_cpu, True) if args.peer == "save_on_cpu" else contextlib.nullcontext
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def forward(batch: Any) -> Tensor:
        with saving(), torch.autocast(device.type, torch.bfloat16, enabled=args.workload in workloads.LLAMAS):
            return loss_of(runner, batch, device)

    with fitting(model, optimizer, args.peer) as fitted, (args.out / "metrics.jsonl").open("w") as metrics:
        for step, batch in enumerate(itertools.islice(batches, args.steps), 1):
            if fitted:
                loss = fitted.step(forward, batch)
            else:
                (loss := forward(batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
            print(json.dumps({"step": step, "loss": loss.item()}), file=metrics, flush=True)
        return "" if args.workload in workloads.LLAMAS else digest(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("workload", "peer", "optimizer", "device"):
        parser.add_argument(f"--{name}", required=True)
    for name, kind in (("batch-size", int), ("steps", int), ("threads", int), ("lr", float), ("out", Path)):
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # workers' memory would go uncounted
    try:
        result = {"status": "ok", "digest": train(args)}
    except Exception as error:  # a peer may be missing, or fail on a model: that is a finding
        status = {ModuleNotFoundError: "not installed", torch.OutOfMemoryError: "oom"}.get(type(error), "failed")
        result = {"status": status, "error": f"{type(error).__name__}: {error}"}
    (args.out / "result.json").write_text(json.dumps(result))
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
