# @package _global_
# The CIFAR ResNet of depth 32 (0.46M parameters).
#   launch bench model=resnet32 strategy=dtr budget=50%
defaults:
  - override /data: synthetic
  - _self_

model:
  _target_: tightfit.engine.models.cnn.cifar_resnet
  depth: 32  # 6n + 2
  num_classes: 10
  channels: ${oc.select:data.channels,3}

batch_size: 32
