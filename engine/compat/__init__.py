"""Every use of a private name of PyTorch or transformers, and the helper that patches their classes."""
