# @package _global_
# A 4.9M-parameter GPT over bytes: the default, which learns in a minute with no download.
#   launch model=small_gpt model.layers=12 model.context=256
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.gpt.SmallGPT
  vocabulary: 256  # bytes; with data.tokenizer, that tokenizer's size
  context: 128     # tokens per row; text data follows it
  width: 256
  layers: 6
  heads: 4
  dropout: 0.0
