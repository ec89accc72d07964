"""Simulators and solvers: pure functions on numbers, with no torch."""
