# @package _global_
# The CIFAR ResNet of depth 20 (0.27M parameters).
#   launch bench model=resnet20 strategy=dtr budget=50%
defaults:
  - override /data: synthetic
  - _self_

model:
  _target_: tightfit.engine.models.cnn.cifar_resnet
  depth: 20  # 6n + 2
  num_classes: 10
  channels: ${oc.select:data.channels,3}

batch_size: 32
