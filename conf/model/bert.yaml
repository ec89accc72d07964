# @package _global_
# Pretrained BERT base (110M parameters), fine-tuned on masked tokens. Needs the hf extra.
#   launch model=bert budget=1GiB data=text data.path=FILE
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.hf.load
  name: google-bert/bert-base-uncased  # a name on the hub, or a folder
  task: masked_lm
  pretrained: true                     # false keeps the architecture and draws new weights
  dtype: float32                       # of the weights: float32, bfloat16, float16, or auto for the checkpoint's
  config: {}                           # laid over the model's own: +model.config.KEY=VALUE
  context: 128                         # tokens per row; text data follows it
  tokenizer: ${.name}                  # what text data is encoded with

batch_size: 2
optimizer:
  lr: ${oc.select:adapter.optimizer_defaults.lr,2.0e-5}
