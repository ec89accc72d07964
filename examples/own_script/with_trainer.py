"""A Hugging Face Trainer under a budget: it trains, saves, resumes, evaluates and generates.

    python examples/own_script/with_trainer.py 2GiB

Needs transformers and accelerate. The model is small and random, so that nothing is downloaded.
"""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from tightfit.engine import fit


def main(budget: str, folder: str) -> dict[str, object]:
    set_seed(0)
    shape = {"n_layer": 4, "n_embd": 64, "n_head": 4, "n_positions": 64, "vocab_size": 64}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1, 64, (32, 32))]
    arguments = TrainingArguments(
        folder, max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=3, report_to=[]
    )

    with fit(model, budget=budget):
        # A Trainer moves its model to the GPU as it is made, so it is made inside the block.
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
        trainer.train()
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-3")
        loss = trainer.evaluate()["eval_loss"]
        prompt = rows[0]["input_ids"][None, :8].to(model.device)
        tokens = model.generate(prompt, max_new_tokens=4, do_sample=True, pad_token_id=0).tolist()

    print(f"validation loss {loss:.4f}, generated {tokens[0][8:]}")
    return {"loss": loss, "tokens": tokens, "weights": model.state_dict()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else "auto", scratch)
