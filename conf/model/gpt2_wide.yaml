# @package _global_
# A two-layer GPT-2 of width 8192 (1.6B random weights), for region plans. Needs the hf extra.
#   launch plan model=gpt2_wide strategy=region budget=4000MiB precision=fp16
defaults:
  - override /data: synthetic_tokens
  - _self_

model:
  _target_: tightfit.engine.models.hf.untrained
  family: gpt2
  task: causal_lm
  vocabulary: 1024
  context: 8  # tokens per row; token data follows it
  config:
    n_embd: 8192
    n_layer: 2
    n_head: 32
    n_positions: 1024

batch_size: 64
