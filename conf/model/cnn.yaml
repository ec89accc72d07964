# @package _global_
# Two convolutions and two linear layers, for MNIST-sized images.
#   launch model=cnn epochs=2
defaults:
  - override /data: fashion_mnist
  - _self_

model:
  _target_: tightfit.engine.models.cnn.small_cnn
  num_classes: 10
  width: 16  # channels of the first convolution
  channels: ${oc.select:data.channels,1}
  size: ${oc.select:data.size,28}

batch_size: 64
