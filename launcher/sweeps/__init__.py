"""Run many jobs and report on them."""
