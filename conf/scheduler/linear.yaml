# A linear warm-up, then a straight line down to the last step.
#   launch scheduler=linear scheduler.warmup_steps=5%
_target_: tightfit.engine.training.schedules.linear
warmup_steps: 0    # a count, or a share of the run such as 0.05 or 5%
final_factor: 0.0  # the last rate, as a multiple of optimizer.lr
