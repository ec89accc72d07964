# Cut the model into stages, a process each, and pipeline micro-batches through them.
# Choose this when there are several devices and the model fits none alone.
#   launch strategy=gpipe stages=2 microbatches=8
name: gpipe
