# Mean squared error.
_target_: torch.nn.MSELoss
reduction: mean
