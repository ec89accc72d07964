# @package _global_
# Inception-v4 (43M parameters).
#   launch bench model=inceptionv4 strategy=dtr budget=50%
defaults:
  - override /data: synthetic_inception
  - _self_

model:
  _target_: tightfit.engine.models.inception.inception_v4
  num_classes: 1001
  channels: ${oc.select:data.channels,3}

batch_size: 10
