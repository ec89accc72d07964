# The root config: an option of each group, on top of the keys that every job has.
# `launch --cfg job` prints all keys with their defaults. Change one on the command line or in a job file:
#   launch strategy=offload slices=2 optimizer.lr=1e-4
defaults:
  - tightfit_keys  # declared with their types and checks in engine/spec, and gathered in launcher/config/schema.py
  - _self_
  - strategy: auto
  - optimizer: adamw
  - scheduler: constant
  - loss: cross_entropy
  - adapter: none
  - data: pydoc
  - model: small_gpt  # last, so that a model can name its own data, loss and batch size

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-sweep
