"""PyTorch's compiler, which we never run and which others import."""


def import_compiler() -> None:
    import torch._dynamo  # noqa: F401
