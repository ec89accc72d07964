# @package _global_
# 102 linear layers (110M parameters): fairscale's offload benchmark, all weights.
#   launch model=seq strategy=offload slices=3 steps=5
defaults:
  - override /data: synthetic_vectors
  - override /optimizer: sgd
  - _self_

model:
  _target_: tightfit.engine.models.mlp.linear_stack
  features: 10000
  width: 1000
  layers: 100  # square layers between the first and the last
  num_classes: 5

batch_size: 8
optimizer:
  lr: 1.0e-3
