"""The ledger that the runtime and the simulator share, with the trace and the plan. No torch."""
