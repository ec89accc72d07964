# Random vectors with random labels.
#   launch model=seq steps=5
_target_: tightfit.engine.data.synthetic.vectors
features: ${oc.select:model.features,10000}
classes: ${oc.select:model.num_classes,5}
samples: 3840
val_samples: 16
