"""The models that the built-in options name."""
