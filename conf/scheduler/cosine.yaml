# A linear warm-up, then half a cosine down to the last step.
#   launch scheduler=cosine scheduler.warmup_steps=100
_target_: tightfit.engine.training.schedules.cosine
warmup_steps: 0    # a count, or a share of the run such as 0.05 or 5%
final_factor: 0.0  # the last rate, as a multiple of optimizer.lr
