"""Replace attributes of a class or a module for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    """One that the owner only inherited is inherited again afterwards."""
    own = {name: vars(owner).get(name) for name in attributes}
    for name, attribute in attributes.items():
        setattr(owner, name, attribute)
    try:
        yield
    finally:
        for name, attribute in own.items():
            if attribute is None:
                delattr(owner, name)
            else:
                setattr(owner, name, attribute)


@contextmanager
def shadowed(instance: object, name: str, value: Any) -> Iterator[None]:
    """Give one object an attribute, past its ``__setattr__``, which a module or a TorchScript module overrides."""
    attributes = vars(instance)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)
