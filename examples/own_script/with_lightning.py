"""A Lightning Trainer under a budget: it trains, validates, saves and resumes.

    python examples/own_script/with_lightning.py 2GiB

Needs lightning.
"""

import sys
import tempfile
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tightfit.engine import fit


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(8))
        self.net = nn.Sequential(*blocks, nn.Linear(64, 4))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor], number: int) -> None:
        self.log("val_loss", self.training_step(batch, number))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(budget: str, folder: str) -> dict[str, object]:
    lightning.seed_everything(0)
    model = Classifier()
    loader = DataLoader(TensorDataset(torch.randn(384, 64), torch.randint(4, (384,))), 64)
    options: dict[str, Any] = {"devices": 1, "gradient_clip_val": 0.5, "logger": False, "enable_checkpointing": False}

    with fit(model, budget=budget):
        trainer = lightning.Trainer(max_epochs=1, **options)
        trainer.fit(model, loader, loader)
        trainer.save_checkpoint(f"{folder}/epoch.ckpt")
        trainer = lightning.Trainer(max_epochs=2, **options)
        trainer.fit(model, loader, loader, ckpt_path=f"{folder}/epoch.ckpt")

    loss = trainer.callback_metrics["val_loss"].item()
    print(f"validation loss {loss:.4f} after {trainer.global_step} steps")
    return {"loss": loss, "weights": model.state_dict()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else "auto", scratch)
