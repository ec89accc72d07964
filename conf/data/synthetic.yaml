# Random 32 x 32 images with random labels, for measuring memory and speed.
#   launch bench model=resnet32 data=synthetic
_target_: tightfit.engine.data.synthetic.images
size: 32
channels: 3
classes: ${oc.select:model.num_classes,10}
samples: 3840
val_samples: 64
