"""Marks what users import from `perdure`. It is here because every layer defines some of it."""

from typing import TypeVar

T = TypeVar("T")


def public(definition: T, module: str = "perdure") -> T:
    """Have pickles and tracebacks name it as users import it, so that its file can move."""
    definition.__module__ = module
    return definition
