"""What the Hugging Face Trainer and axolotl call our keys and options, so that a refusal can name the one meant."""

from pathlib import Path

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.words import fold, show

from .settings import Setting

# What to write here, and their keys for it. {} stands for the value.
_OURS = {
    "model=hf model.name={}": "base_model model_name model_name_or_path model_id pretrained_model_name_or_path",
    "model.tokenizer={}": "tokenizer tokenizer_name tokenizer_config",
    "model.dtype={}": "torch_dtype dtype",
    "model.context={}": "sequence_len max_seq_length max_seq_len max_length cutoff_len block_size",
    "data=chat data.path=FILE": "datasets dataset dataset_name train_file train_dataset",
    "data.val_path=FILE": "test_datasets validation_file eval_dataset",
    "data.val_fraction={}": "val_set_size",
    "data.pack={}": "sample_packing packing",
    "data.template=FILE": "chat_template chat_template_jinja",
    "data.add_tokens={}": "tokens",
    "data=preference": "rl",
    "generation.max_new_tokens={}": "max_new_tokens max_tokens generation_max_length",
    "generation.temperature={}": "temperature",
    "loss.beta={}": "rl_beta dpo_beta",
    "adapter=lora": "use_peft",
    "adapter=qlora": "load_in_4bit load_in_8bit",
    "adapter.r={}": "lora_r lora_rank",
    "adapter.alpha={}": "lora_alpha",
    "adapter.dropout={}": "lora_dropout",
    "adapter.targets={}": "lora_target_modules target_modules",
    "adapter.targets=null": "lora_target_linear",
    "model.name={}": "lora_model_dir",
    "optimizer={}": "optim",
    "optimizer.lr={}": "learning_rate",
    "optimizer.weight_decay={}": "weight_decay",
    "optimizer.betas=[BETA1,BETA2]": "adam_beta1 adam_beta2",
    "optimizer.eps={}": "adam_epsilon",
    "scheduler={}": "lr_scheduler lr_scheduler_type",
    "scheduler.warmup_steps={}, with scheduler=linear or cosine": "warmup_steps warmup_ratio",
    "batch_size={}": "per_device_train_batch_size per_device_eval_batch_size micro_batch_size train_batch_size",
    "accumulate={}": "gradient_accumulation_steps",
    "epochs={}": "num_train_epochs num_epochs max_epochs",
    "steps={}": "max_steps",
    "clip_norm={}": "max_grad_norm",
    "precision=bf16": "bf16",
    "precision=fp16": "fp16",
    "budget=SIZE, which recomputes as much as it must, or strategy=checkpoint": "gradient_checkpointing",
    "nproc=N shard=true": "fsdp fsdp_config deepspeed",
    "workers={}": "dataloader_num_workers num_workers",
    "eval_every={}": "eval_steps",
    "eval_every=STEPS": "eval_strategy evaluation_strategy evals_per_epoch",
    "keep_best=val_loss": "load_best_model_at_end metric_for_best_model",
    "patience={}": "early_stopping_patience",
    "save_every={}": "save_steps",
    "save_every=STEPS": "save_strategy saves_per_epoch",
    "resume={}": "resume_from_checkpoint",
    "resume=auto": "auto_resume_from_checkpoints",
    "logger={}": "report_to",
    "logger=wandb": "use_wandb wandb_project",
    "hydra.run.dir={}": "output_dir",
    "device=cpu": "use_cpu no_cuda",
}
_KEYS = {theirs: ours for ours, keys in _OURS.items() for theirs in keys.split()}
_SHORTEST_IN_A_GROUP = 3  # A shorter name there is more likely a slip, as optimizer.rl is.
_OPTIONS = {
    "optimizer": dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"), "adamw")
    | dict.fromkeys(("adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), "adamw_8bit"),
    "scheduler": {"constant_with_warmup": "linear scheduler.final_factor=1", "cosine_with_min_lr": "cosine"},
}


def meant_key(key: str, value: object = None) -> str | None:
    """What to write for a key of theirs, which may have been put in one of our groups."""
    name = fold(key.rpartition(".")[2])
    ours = None if "." in key and len(name) < _SHORTEST_IN_A_GROUP else _KEYS.get(name)
    shown = "VALUE" if value is None else show(value)
    return ours and ours.format(_OPTIONS.get(ours.partition("=")[0], {}).get(shown, shown))


def meant_option(group: str, name: str) -> str | None:
    """What to write for something that is no option of the group."""
    is_path = "/" in name or Path(name).suffix or Path(name).exists()
    if group == "model" and is_path:
        return f"model=hf model.name={name}"
    if group == "data" and is_path:
        return f"data=chat data.path={name}, or another kind of data with that data.path"
    ours = _OPTIONS.get(group, {}).get(fold(name))
    return ours and f"{group}={ours}"


def refuse_their_keys(settings: list[Setting]) -> None:
    """All at once, since a job file written for another tool has many."""
    theirs = {s.group: (s, meant) for s in settings if (meant := meant_key(s.group, s.value))}
    lines = [str(setting.error(f"{key} is not a key. Write {meant}.")) for key, (setting, meant) in theirs.items()]
    if lines:
        raise ConfigError("\n".join(lines))
