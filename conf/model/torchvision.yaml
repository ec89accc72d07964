# @package _global_
# Any torchvision classifier, by model.name.
# Further keys go to its constructor: +model.dropout=0.1
#   launch model=torchvision model.name=mobilenet_v2 data=imagefolder data.root=DIR
defaults:
  - override /data: synthetic_imagenet
  - _self_

model:
  _target_: tightfit.engine.models.vision.classifier
  name: resnet18
  weights: null  # DEFAULT downloads torchvision's pretrained weights
  num_classes: 1000
  channels: ${oc.select:data.channels,3}
