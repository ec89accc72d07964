"""What a step costs the host, as a ratio to a plain loop's.

    python benchmarks/host_time.py [--pairs 60] [--rows half lengths]

The model is a Llama of full depth and toy width, so a step is all Python and dispatch: the part that bounds a step on
a fast GPU. Each row runs in a process of its own, in turns with a plain loop, and its figure is the median ratio.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import cycle
from statistics import median, quantiles
from typing import Any, NamedTuple

from turns import in_turns

WARM_UP = 8
BOUNDS = ("hooks", "mode", "key")  # what watching costs with nothing of Tightfit in it


class Row(NamedTuple):
    label: str
    way: str  # plain, one of BOUNDS, or a budget for fit
    lora: bool = False
    lengths: tuple[int, ...] = (32,)


ROWS = {
    "plain": Row("a plain loop, against itself", "plain"),
    "hooks": Row("empty saved-tensor hooks", "hooks"),
    "mode": Row("an empty dispatch mode", "mode"),
    "key": Row("an empty fallback on a dispatch key, which views skip", "key"),
    "fits": Row("`fit`, everything fits", "auto"),
    "most": Row("`fit` at 95%", "95%"),
    "half": Row("`fit` at 50%", "50%"),
    "lora": Row("`fit` at 50%, LoRA", "50%", lora=True),
    "lengths": Row("`fit` at 50%, lengths from 17 to 32", "50%", lengths=(32, *range(17, 32, 2), *range(30, 17, -2))),
}


def build(lora: bool) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, use_cache=False, **widths))
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def around(way: str) -> AbstractContextManager[Any]:
    import torch

    from tightfit.engine.compat.dispatch import kernel_of
    from tightfit.engine.compat.dispatch_hooks import ModeHook, make_dispatch_hook

    def only_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kernel_of(func)(*args, **kwargs)

    @contextmanager
    def but_for_views() -> Iterator[None]:
        with (hook := make_dispatch_hook(only_call)).on(), hook.hiding_views():
            yield

    if way == "hooks":
        return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor)
    if way == "mode":
        return ModeHook(only_call).on()
    return but_for_views() if way == "key" else nullcontext()


@contextmanager
def stepper(row: Row) -> Iterator[Callable[[], object]]:
    import torch

    from tightfit.engine import fit

    torch.set_num_threads(1)
    torch.manual_seed(0)
    batches = cycle([torch.randint(256, (1, length)) for length in row.lengths])
    model = build(row.lora)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, labels=tokens).loss

    def own_step() -> None:
        with around(row.way):
            loss(next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    if row.way in ("plain", *BOUNDS):
        yield own_step
        return
    with fit(model, optimizer, row.way) as fitted:
        yield lambda: fitted.step(loss, next(batches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    print("| way | plain ms | step / plain | quartiles |\n| --- | --- | --- | --- |")
    for row in map(ROWS.__getitem__, args.rows):
        pairs = in_turns(partial(stepper, row._replace(way="plain")), partial(stepper, row), args.pairs, WARM_UP)
        low, middle, high = quantiles([second / first for first, second in pairs], n=4)
        milliseconds = 1000 * median(first for first, _ in pairs)
        print(f"| {row.label} | {milliseconds:.0f} | {middle:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
