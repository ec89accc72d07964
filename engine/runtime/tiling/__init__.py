"""Chains of row-wise operators, run a range of rows at a time so that what lies between their ends never exists."""
