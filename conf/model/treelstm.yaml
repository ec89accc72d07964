# @package _global_
# A TreeLSTM over a full binary tree, or with data=random_trees a different tree per sample.
# The DTR paper's size: batch_size=640 data.depth=9
#   launch bench model=treelstm strategy=dtr budget=50%
defaults:
  - override /data: full_trees
  - _self_

model:
  _target_: tightfit.engine.models.recurrent.TreeLSTM
  features: 100
  hidden: 300

batch_size: 100
