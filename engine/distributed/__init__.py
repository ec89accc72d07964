"""The processes of one job, and data parallelism among them."""
