"""The one door to what is private in PyTorch and transformers, and the one way to patch their classes."""
