"""The training loop: a step, validation, and the figures that it reports."""
