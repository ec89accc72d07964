"""Hold a job to its budget: trace its passes, plan them, follow the plans, and refuse what cannot fit."""
