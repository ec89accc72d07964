# Train the model's own weights.
_target_: null
