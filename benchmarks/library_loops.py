"""Five libraries' own ways to train, on random weights and data, at sizes where tensors dominate the process.

Each takes so many optimizer steps on the CPU, and returns its model. None knows of Tightfit.
"""

import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple


def dpo(steps: int, is_toy: bool) -> Any:
    """At TRL's defaults, with gradient checkpointing and a reference model, but in float32."""
    import datasets
    import tokenizers
    import torch
    import transformers
    import trl

    width, layers, words, length = (32, 2, 64, 8) if is_toy else (512, 8, 8192, 64)
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(words)}, "w1"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]", eos_token="[END]")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )

    def text() -> str:
        return "".join(f" w{n}" for n in torch.randint(words, (length,)).tolist())

    pairs = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(2 * steps)]
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        args = trl.DPOConfig(folder, max_steps=steps, per_device_train_batch_size=2, use_cpu=True, bf16=False, **quiet)
        data = datasets.Dataset.from_list(pairs)
        trainer = trl.DPOTrainer(folder, args=args, train_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.model


def unet_lora(steps: int, is_toy: bool) -> Any:
    """The step of diffusers' text-to-image LoRA example, from latents and text embeddings."""
    import accelerate
    import diffusers
    import peft
    import torch

    channels, batch, side = ((32, 32, 32), 1, 8) if is_toy else ((64, 128, 256), 8, 32)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=channels,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=256,
        attention_head_dim=2,
    ).requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(peft.LoraConfig(r=4, init_lora_weights="gaussian", target_modules=targets))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    accelerator, schedule = accelerate.Accelerator(cpu=True), diffusers.DDPMScheduler()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(weights, 1e-4))
    for _ in range(steps):
        latents, noise = torch.randn(2, batch, 4, side, side)
        times, text = torch.randint(1000, (batch,)), torch.randn(batch, 77, 256)
        predicted = model(schedule.add_noise(latents, noise, times), times, text).sample
        accelerator.backward(torch.nn.functional.mse_loss(predicted, noise))
        accelerator.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def nnunet(steps: int, is_toy: bool) -> Any:
    """nnU-Net's network at half its usual width, with its optimizer, clipping and deep supervision."""
    import torch
    from dynamic_network_architectures.architectures.unet import PlainConvUNet
    from monai.losses import DiceCELoss
    from torch import nn

    features, side = ([4, 8, 8], 16) if is_toy else ([16, 32, 64, 128, 256], 96)
    model = PlainConvUNet(
        input_channels=1,
        n_stages=len(features),
        features_per_stage=features,
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=[1] + [2] * (len(features) - 1),
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.99, weight_decay=3e-5, nesterov=True)
    loss_of = DiceCELoss(to_onehot_y=True, softmax=True)
    for _ in range(steps):
        patch, labels = torch.randn(1, 1, side, side, side), torch.randint(3, (1, 1, side, side, side))
        optimizer.zero_grad()
        scales = enumerate(model(patch))
        sum(loss_of(logits, labels[..., :: 2**n, :: 2**n, :: 2**n]) / 2**n for n, logits in scales).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 12)
        optimizer.step()
    return model


def sage(steps: int, is_toy: bool) -> Any:
    """The whole graph as one batch, from a list of edges."""
    import torch
    from torch_geometric.nn import GraphSAGE

    nodes = 1000 if is_toy else 50_000
    features, edges, labels = torch.randn(nodes, 128), torch.randint(nodes, (2, 10 * nodes)), torch.randint(8, (nodes,))
    model = GraphSAGE(128, 128, num_layers=4, out_channels=8, dropout=0.2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(features, edges), labels).backward()
        optimizer.step()
    return model


def vit(steps: int, is_toy: bool) -> Any:
    """With the optimizer, loss, drop path and clipping of timm's training script."""
    import timm.loss
    import timm.optim
    import timm.utils
    import torch

    batch, smaller = (2, {"depth": 2, "embed_dim": 48}) if is_toy else (8, {})
    model = timm.create_model("vit_small_patch16_224", drop_path_rate=0.1, **smaller)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    for _ in range(steps):
        logits = model(torch.randn(batch, 3, 224, 224))
        timm.loss.LabelSmoothingCrossEntropy()(logits, torch.randint(1000, (batch,))).backward()
        timm.utils.dispatch_clip_grad(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


class Loop(NamedTuple):
    label: str
    run: Callable[[int, bool], Any]


LOOPS = {
    "dpo": Loop("TRL's `DPOTrainer`, a Llama of 36M", dpo),
    "unet": Loop("a diffusers UNet with LoRA", unet_lora),
    "nnunet": Loop("nnU-Net's network at half width, 96³", nnunet),
    "sage": Loop("PyG's GraphSAGE, 500,000 edges", sage),
    "vit": Loop("timm's ViT-S/16", vit),
}
