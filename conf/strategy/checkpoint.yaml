# Keep only each unit's input and recompute the rest in backward.
# Choose this when activations overflow and one more forward pass is a fair price.
#   launch strategy=checkpoint
name: checkpoint
step_in_backward: true  # update each weight once its gradient is whole, where that is exact; frees gradients early
