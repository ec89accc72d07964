"""A loop written for accelerate, under a budget: it accumulates, clips, saves and resumes.

    python examples/own_script/with_accelerate.py 2GiB

Needs accelerate.
"""

import sys
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tightfit.engine import fit


def main(budget: str, folder: str) -> dict[str, object]:
    set_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(8))
    model = nn.Sequential(*blocks, nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(TensorDataset(torch.randn(384, 64), torch.randint(4, (384,))), 64, shuffle=True)

    with fit(model, budget=budget):
        # It moves the model to the GPU, so it is called inside the block.
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for _ in range(2):
            for x, y in loader:
                with accelerator.accumulate(model):
                    loss = nn.functional.cross_entropy(model(x), y)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
            accelerator.save_state(folder)
            accelerator.load_state(folder)

    print(f"loss {loss.item():.4f}")
    return {"loss": loss.item(), "weights": model.state_dict()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else "auto", scratch)
