# @package _global_
# A four-layer BERT of width 8192 (1.4B random weights), for region plans. Needs the hf extra.
#   launch plan model=bert_wide strategy=region budget=5GiB precision=fp16
defaults:
  - override /data: synthetic_tokens
  - _self_

model:
  _target_: tightfit.engine.models.hf.untrained
  family: bert
  task: causal_lm
  vocabulary: 1024
  context: 64  # tokens per row; token data follows it
  config:
    hidden_size: 8192
    num_hidden_layers: 4
    num_attention_heads: 32
    intermediate_size: 3072
    max_position_embeddings: 8192
    is_decoder: true
    attn_implementation: eager  # the CPU's other attention keeps float32 copies, which a GPU's does not

batch_size: 64
