# Evict activations as the step runs and recompute them on use.
# Choose this when activations overflow, above all if the graph changes from batch to batch.
#   launch strategy=dtr budget=50%
name: dtr
