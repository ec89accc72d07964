# Offload only as many regions of weights as the budget needs, chosen by a solver.
# Choose this when weights overflow the budget by a little.
#   launch strategy=region budget=60%
name: region
