# Train the model as it is: every weight that requires a gradient.
_target_: tightfit.engine.models.adapters.none
