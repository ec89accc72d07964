# The fastest exact mix of keeping, spilling and recomputing that fits the budget.
#   launch budget=1GiB
name: auto
step_in_backward: true  # update each weight once its gradient is whole, where that is exact; frees gradients early
step_on_host: false  # with a GPU, let the CPU update what is offloaded; fewer copies, but equal only to rounding
split_products: false  # also run the products around the logits in pieces, so that those never exist; equal only to rounding
