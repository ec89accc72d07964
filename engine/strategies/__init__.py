"""A file per strategy: a profile goes in, a plan comes out."""
