# Plain PyTorch: the result that every other strategy must equal.
#   launch strategy=none
name: none
