# @package _global_
# A two-layer GRU language model, stepped cell by cell.
#   launch bench model=gru_encoder strategy=dtr budget=50%
defaults:
  - override /data: pydoc
  - _self_

model:
  _target_: tightfit.engine.models.language.recurrent_lm
  cell: gru
  vocabulary: 256  # bytes; with data.tokenizer, that tokenizer's size
  context: 35      # tokens per row; text data follows it
  width: 200
  layers: 2
  dropout: 0.2

batch_size: 64
