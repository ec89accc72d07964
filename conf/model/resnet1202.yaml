# @package _global_
# The CIFAR ResNet of depth 1202 (19M parameters).
#   launch bench model=resnet1202 strategy=dtr budget=50%
defaults:
  - override /data: synthetic
  - _self_

model:
  _target_: tightfit.engine.models.cnn.cifar_resnet
  depth: 1202  # 6n + 2
  num_classes: 10
  channels: ${oc.select:data.channels,3}

batch_size: 10
