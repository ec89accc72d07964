# Evict activations as the step runs and recompute them on use.
# Choose this when activations overflow, above all if the graph changes from batch to batch.
#   launch strategy=dtr budget=50%
name: dtr
heuristic: dtr_eq  # dtr_eq, dtr, dtr_local, lru, size, msps or random
max_recompute: 3.0  # give up when replays take this multiple of a pass's own operator time
save_log: false  # write the operator log, to replay offline at other budgets
step_in_backward: true  # update each weight once its gradient is whole, where that is exact; frees gradients early
