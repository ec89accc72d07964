# @package _global_
# torchvision's DenseNet-121 (8.0M parameters).
#   launch bench model=tv_densenet121 strategy=dtr budget=50%
defaults:
  - override /data: synthetic_imagenet
  - _self_

model:
  _target_: tightfit.engine.models.vision.classifier
  name: densenet121
  weights: null  # DEFAULT downloads torchvision's pretrained weights
  num_classes: 1000
  channels: ${oc.select:data.channels,3}

batch_size: 4
