# Cross-entropy of logits against class indices.
_target_: torch.nn.CrossEntropyLoss
label_smoothing: 0.0
ignore_index: -100
