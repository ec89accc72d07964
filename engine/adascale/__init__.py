"""AdaScale: the gain's estimate, and an optimizer wrapper for a user's own loop."""
