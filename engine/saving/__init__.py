"""Checkpoints and saved weights, written and read within the budget."""
