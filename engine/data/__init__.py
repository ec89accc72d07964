"""The datasets that the built-in options name."""
