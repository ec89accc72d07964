"""Find where a model can be cut exactly, and balance the stages."""
