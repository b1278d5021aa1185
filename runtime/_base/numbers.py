"""Checks of numbers and durations. `checks` offers them too; `errors` needs them from below it."""

import math
from datetime import timedelta
from typing import cast

LONGEST_DURATION = 1000 * 365 * 86400.0  # so that any deadline is still a date


def number(what: str, value: object, least: float = 0.0, most: float = math.inf) -> float:
    """Check a finite number from `least` to `most`. A bool is not one."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}")
    if not (least <= value <= most and abs(value) < 1e300):
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{what} must be finite and {bounds}, not {value!r}")
    return float(value)


def duration(what: str, value: object) -> float:
    """Check seconds or a `timedelta`, not negative, and give seconds."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return number(f"{what}, in seconds,", seconds, 0.0, LONGEST_DURATION)


def time_left(what: str, value: object) -> float:
    """Like `duration`, but allows a negative one, as `deadline - now` is once it has passed."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    is_past = isinstance(seconds, int | float) and -math.inf < seconds < 0
    return cast(float, seconds) if is_past else duration(what, seconds)
