# Teach a small chat model a way of answering, with LoRA, in 1 GiB. Needs the finetune extra.
#   launch examples/chat_lora.yaml data.path=YOUR_FILE
# For a full fine-tune, add adapter=none. The rows of chats.jsonl were written by a language model.
model: hf
model.name: HuggingFaceTB/SmolLM2-135M-Instruct
data: chat
data.path: examples/chats.jsonl
adapter: lora

budget: 1GiB
batch_size: 2
epochs: 3
scheduler: cosine
