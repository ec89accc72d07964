# @package _global_
# Any Hugging Face model, by model.name: a hub name or a folder. Needs the hf extra.
# Text data serves the tasks causal_lm and masked_lm. With your own data there are also seq2seq_lm,
# sequence_classification, token_classification, question_answering and image_classification.
#   launch model=hf model.name=distilbert/distilgpt2
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.hf.load
  name: null           # a name on the hub, or a folder
  task: causal_lm
  pretrained: true     # false keeps the architecture and draws new weights
  dtype: float32       # of the weights: float32, bfloat16, float16, or auto for the checkpoint's
  config: {}           # laid over the model's own: +model.config.KEY=VALUE
  context: 128         # tokens per row; text data follows it
  tokenizer: ${.name}  # what text data is encoded with

batch_size: 2
optimizer:
  lr: 5.0e-5
