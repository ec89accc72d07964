"""The part of ``torch.load`` that reads the zip format. It gives each storage its contents before a tensor gets it."""

from typing import Any

# A function of torch.serialization. The older format fills its storages last, which the runtime would not see.
ZIP_LOADER = "_load"


def maps_the_file(keywords: dict[str, Any]) -> bool:
    """Whether the zip loader was called for ``mmap=True``."""
    return keywords.get("overall_storage") is not None
