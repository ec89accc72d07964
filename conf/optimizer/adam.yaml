# Adam; its state takes twice the weights' memory.
#   launch optimizer=adam optimizer.lr=3e-4
_target_: torch.optim.Adam
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.0
fused: true  # several times faster; rounds differently from the unfused kind
