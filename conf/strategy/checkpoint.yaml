# Keep only each unit's input and recompute the rest in backward.
# Choose this when activations overflow and one more forward pass is a fair price.
#   launch strategy=checkpoint
name: checkpoint
