"""Showing a long sequence a page at a time."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from starlette.requests import Request

T = TypeVar("T")

PAGE_SIZE = 50


class Page(Generic[T]):
    """One page of a sequence. Pages count from 1, and a number out of range gives the nearest."""

    def __init__(self, everything: Sequence[T], number: int) -> None:
        self.total = len(everything)
        self.last = max(1, -(-self.total // PAGE_SIZE))
        self.number = min(max(number, 1), self.last)
        self.skipped = (self.number - 1) * PAGE_SIZE
        self.rows = everything[self.skipped : self.skipped + PAGE_SIZE]


def number_in(request: Request, name: str, default: int = 1) -> int:
    """A whole number from the request's query."""
    text = request.query_params.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)
