# @package _global_
# torchvision's ResNet-50 (26M parameters).
#   launch bench model=tv_resnet50 strategy=dtr budget=50%
defaults:
  - override /data: synthetic_imagenet
  - _self_

model:
  _target_: tightfit.engine.models.vision.classifier
  name: resnet50
  weights: null  # DEFAULT downloads torchvision's pretrained weights
  num_classes: 1000
  channels: ${oc.select:data.channels,3}

batch_size: 12
