"""Run one job in processes of its own, and judge what it came to."""
