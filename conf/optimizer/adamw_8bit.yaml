# AdamW with its state in 8 bits, which takes half the weights' memory where AdamW's takes twice.
# It steps after backward, so all gradients are kept; under a tight budget, optimizer=adamw may need less.
#   launch optimizer=adamw_8bit optimizer.lr=3e-4
_target_: tightfit.engine.training.adamw_8bit.AdamW8bit
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
