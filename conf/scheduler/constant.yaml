# The same learning rate throughout.
_target_: tightfit.engine.training.schedules.constant
