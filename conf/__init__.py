"""The built-in Hydra options: a folder per choice, a file per option."""
