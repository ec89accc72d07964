# The fastest exact mix of keeping, spilling and recomputing that fits the budget.
#   launch budget=1GiB
name: auto
