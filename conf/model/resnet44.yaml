# @package _global_
# The CIFAR ResNet of depth 44 (0.66M parameters).
#   launch bench model=resnet44 strategy=dtr budget=50%
defaults:
  - override /data: synthetic
  - _self_

model:
  _target_: tightfit.engine.models.cnn.cifar_resnet
  depth: 44  # 6n + 2
  num_classes: 10
  channels: ${oc.select:data.channels,3}

batch_size: 32
