# Cut the model into stages, a process each, and pipeline micro-batches through them.
# Choose this when there are several devices and the model fits none alone.
#   launch strategy=gpipe stages=2 microbatches=8
name: gpipe
balance: time  # time, size, or the units of each stage, as in [4,2]
schedule: gpipe  # 1f1b starts backward sooner and so holds fewer activations
checkpoint: except_last  # micro-batches recomputed in backward: always, except_last or never
deferred_batch_norm: false  # update running statistics once per batch, not per micro-batch
