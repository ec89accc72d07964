# Random 299 x 299 images with random labels, for measuring memory and speed.
#   launch bench model=inceptionv3 data=synthetic_inception
_target_: tightfit.engine.data.synthetic.images
size: 299
channels: 3
classes: ${oc.select:model.num_classes,1000}
samples: 3840
val_samples: 16
