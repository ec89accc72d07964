# Teach a chat model to answer directly, with DPO and LoRA, in 1 GiB. Needs the finetune extra.
#   launch examples/dpo.yaml data.path=YOUR_FILE
# To go on from a run of your own, add model.name=RUN/weights. A language model wrote and ranked preferences.jsonl.
model: hf
model.name: HuggingFaceTB/SmolLM2-135M-Instruct
data: preference
data.path: examples/preferences.jsonl
data.val_fraction: 0.2
adapter: lora
loss.beta: 0.1

budget: 1GiB
batch_size: 2
epochs: 1
optimizer.lr: 1.0e-4
