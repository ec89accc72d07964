# Random 224 x 224 images with random labels, for measuring memory and speed.
#   launch bench model=tv_resnet50 data=synthetic_imagenet
_target_: tightfit.engine.data.synthetic.images
size: 224
channels: 3
classes: ${oc.select:model.num_classes,1000}
samples: 3840
val_samples: 16
