# SGD under AdaScale: grow the batch with accumulate or nproc and keep the learning rate.
#   launch optimizer=adascale_sgd accumulate=4
defaults:
  - sgd
  - _self_

scale: null  # how many times larger the batch is than the one lr was tuned for; null is accumulate x nproc
smoothing: null  # of the gradient statistics, from 0 to below 1; null is 1 - accumulate x nproc / 1000
