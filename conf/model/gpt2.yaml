# @package _global_
# Pretrained GPT-2 (124M parameters), fully fine-tuned. Needs the hf extra.
#   launch model=gpt2 budget=1GiB data=text data.path=FILE
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.hf.load
  name: openai-community/gpt2  # a name on the hub, or a folder
  task: causal_lm
  pretrained: true             # false keeps the architecture and draws new weights
  dtype: float32               # of the weights: float32, bfloat16, float16, or auto for the checkpoint's
  config: {}                   # laid over the model's own: +model.config.KEY=VALUE
  context: 256                 # tokens per row; text data follows it
  tokenizer: ${.name}          # what text data is encoded with

batch_size: 2
optimizer:
  lr: ${oc.select:loss.optimizer_defaults.lr,${oc.select:adapter.optimizer_defaults.lr,5.0e-5}}
