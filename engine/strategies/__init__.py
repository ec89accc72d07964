"""A file per strategy: a trace goes in, a plan comes out."""
