"""Measure a model and the hardware, for the planners."""
