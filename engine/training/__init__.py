"""The training loop: a step, validation, and the metrics that it reports."""
