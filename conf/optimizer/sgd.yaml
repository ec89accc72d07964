# SGD; no state, or one copy of the weights with momentum.
#   launch optimizer=sgd optimizer.lr=0.1 optimizer.momentum=0.9
_target_: torch.optim.SGD
lr: 0.01
momentum: 0.0
dampening: 0.0
nesterov: false
weight_decay: 0.0
