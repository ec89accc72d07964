# Muon for hidden matrices, and AdamW for embeddings, heads and vectors. Both take the rate that AdamW would.
#   launch optimizer=muon optimizer.lr=3e-4
_target_: tightfit.engine.training.muon.Muon
lr: 1e-3
momentum: 0.95       # Muon's
betas: [0.9, 0.999]  # AdamW's
eps: 1e-8            # AdamW's
weight_decay: 0.01
