# Source and target sequences of random vectors, for model=transformer.
#   launch bench model=transformer data.source=256
_target_: tightfit.engine.data.synthetic.sequence_pairs
source: 10
target: 20
features: ${oc.select:model.width,64}
samples: 3840
val_samples: 0
