# Random vectors on the nodes of a full binary tree, for model=treelstm.
#   launch bench model=treelstm data.depth=9
_target_: tightfit.engine.data.synthetic.full_trees
depth: 6  # 2^depth - 1 nodes
features: ${oc.select:model.features,100}
samples: 12800
val_samples: 0
