"""The region solver and its simulator."""
