# Offload only as many regions of weights as the budget needs, chosen by a solver.
# Choose this when weights overflow the budget by a little.
#   launch strategy=region budget=60%
name: region
solver: asyn  # asyn fetches a region while earlier ones compute; syn waits for each copy
step_in_backward: true  # update each weight once its gradient is whole, where that is exact; frees gradients early
step_on_host: false  # with a GPU, let the CPU update what is offloaded; fewer copies, but equal only to rounding
