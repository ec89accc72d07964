"""A job, its options, its budget and its result: plain data that the launcher shares, with no torch."""
