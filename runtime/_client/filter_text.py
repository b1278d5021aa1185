"""Reads the tags and times that a person types to choose runs. Mistakes raise `ValueError`."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def read_tags(pairs: Iterable[str]) -> dict[str, str] | None:
    tags: dict[str, str] = {}
    for pair in pairs:
        name, sign, value = pair.partition("=")
        if not sign:
            raise ValueError(f"{pair!r} is not NAME=VALUE, such as order=17")
        if tags.setdefault(name, value) != value:
            raise ValueError(f"a run has one value for {name!r}, and this gives two")
    return tags or None


def read_time(text: str, now: datetime) -> datetime:
    """A time with its zone, or an age such as "2h"."""
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return now - timedelta(seconds=float(ago[1]) * SECONDS_IN[ago[2]])
        time = datetime.fromisoformat(re.sub(" UTC$", "Z", text))
    except (ValueError, OverflowError):
        message = f"{text!r} is neither a time, as 2030-01-31T09:00Z, nor an age, as 15m, 2h or 7d"
        raise ValueError(message) from None
    if time.utcoffset() is None:
        example = time.isoformat()
        raise ValueError(f"{text!r} needs a time zone, as {example}Z or {example}+01:00")
    return time
