# Keep weights on the slow tier and bring them to the device a slice at a time.
# Choose this when weights, more than activations, overflow the budget.
#   launch strategy=offload slices=4
name: offload
