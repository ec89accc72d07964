# Binary cross-entropy of logits against targets from 0 to 1.
_target_: torch.nn.BCEWithLogitsLoss
