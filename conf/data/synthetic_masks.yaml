# Random images, each with a mask of zeros and ones.
#   launch bench model=unet data.height=416 data.width=608
_target_: tightfit.engine.data.synthetic.masks
height: 104
width: 152
channels: 3
samples: 3840
val_samples: 8
