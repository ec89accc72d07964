# @package _global_
# A 10-layer transformer language model (293M parameters): fairscale's offload benchmark.
#   launch model=lm strategy=offload slices=3 steps=5
defaults:
  - override /data: synthetic_tokens
  - override /optimizer: adam
  - _self_

model:
  _target_: tightfit.engine.models.language.transformer_lm
  vocabulary: 10000
  context: 31  # tokens per row; token data follows it
  width: 2048
  layers: 10
  heads: 32
  feedforward: 2048
  dropout: 0.0

batch_size: 8
optimizer:
  lr: 1.0e-3
