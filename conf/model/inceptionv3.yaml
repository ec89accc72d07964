# @package _global_
# torchvision's Inception-v3, without its auxiliary head (24M parameters).
#   launch bench model=inceptionv3 strategy=dtr budget=50%
defaults:
  - override /data: synthetic_inception
  - _self_

model:
  _target_: tightfit.engine.models.vision.classifier
  name: inception_v3
  weights: null  # DEFAULT downloads torchvision's pretrained weights
  num_classes: 1000
  channels: ${oc.select:data.channels,3}

batch_size: 8
