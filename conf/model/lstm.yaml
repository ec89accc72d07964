# @package _global_
# One LSTM cell, unrolled over data.length steps.
# The DTR paper's size: model.features=512 model.hidden=1700 batch_size=512 data.length=256
#   launch bench model=lstm strategy=dtr budget=50%
defaults:
  - override /data: synthetic_sequences
  - _self_

model:
  _target_: tightfit.engine.models.recurrent.UnrolledLSTM
  features: 10
  hidden: 300

batch_size: 50
