"""Hold a job to its budget: profile it, decide on a plan, install that, and check the steps."""
