# Sequences of random vectors, for model=lstm.
#   launch bench model=lstm data.length=256
_target_: tightfit.engine.data.synthetic.sequences
length: 128  # steps of the cell
features: ${oc.select:model.features,10}
samples: 12800
val_samples: 0
