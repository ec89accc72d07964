# A differently shaped binary tree per sample, for model=treelstm.
#   launch model=treelstm data=random_trees batch_size=8 strategy=dtr
_target_: tightfit.engine.data.synthetic.random_trees
nodes: 31
features: ${oc.select:model.features,100}
samples: 12800
val_samples: 0
