"""``fit``: a strategy and a budget inside a user's own script."""
