# @package _global_
# The CIFAR ResNet of depth 56 (0.85M parameters).
#   launch bench model=resnet56 strategy=dtr budget=50%
defaults:
  - override /data: synthetic
  - _self_

model:
  _target_: tightfit.engine.models.cnn.cifar_resnet
  depth: 56  # 6n + 2
  num_classes: 10
  channels: ${oc.select:data.channels,3}

batch_size: 16
