# Keep weights on the slow tier and bring them to the device a slice at a time.
# Choose this when weights, more than activations, overflow the budget.
#   launch strategy=offload slices=4
name: offload
checkpoint_activation: true  # keep only each slice's input; costs one more forward pass
prefetch: 1  # slices loaded ahead; each hides copy time and counts against the budget
step_in_backward: true  # update each weight once its gradient is whole, where that is exact; frees gradients early
step_on_host: false  # with a GPU, let the CPU update what is offloaded; fewer copies, but equal only to rounding
