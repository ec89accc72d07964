# @package _global_
# The CIFAR DenseNet-BC of depth 100 (0.77M parameters).
#   launch bench model=densenet100 strategy=dtr budget=50%
defaults:
  - override /data: synthetic
  - _self_

model:
  _target_: tightfit.engine.models.cnn.densenet_bc
  depth: 100  # 6n + 4
  growth: 12
  num_classes: 10
  channels: ${oc.select:data.channels,3}

batch_size: 8
