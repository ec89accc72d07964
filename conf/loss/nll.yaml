# Negative log-likelihood, for a model that ends in log-softmax.
_target_: torch.nn.NLLLoss
ignore_index: -100
