# Multiply the learning rate by gamma at a fixed interval.
#   launch scheduler=step scheduler.every=1000
_target_: tightfit.engine.training.schedules.step
every: 30  # optimizer steps
gamma: 0.1
