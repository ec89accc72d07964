# @package _global_
# A two-layer causal transformer language model.
#   launch bench model=transformer_encoder strategy=dtr budget=50%
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.language.transformer_lm
  vocabulary: 256  # bytes; with data.tokenizer, that tokenizer's size
  context: 35      # tokens per row; text data follows it
  width: 200
  layers: 2
  heads: 2
  feedforward: 200
  dropout: 0.2

batch_size: 64
