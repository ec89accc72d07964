# @package _global_
# A U-Net with one output channel and bilinear upsampling.
# The DTR paper's size: model.width=64 data.height=416 data.width=608
#   launch bench model=unet strategy=dtr budget=50%
defaults:
  - override /data: synthetic_masks
  - override /loss: bce_with_logits
  - _self_

model:
  _target_: tightfit.engine.models.unet.UNet
  width: 16  # channels of the first block
  channels: ${oc.select:data.channels,3}

batch_size: 4
