"""Numbers, times and long texts, as people read them."""

from datetime import datetime, timedelta

UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(span: timedelta) -> str:
    seconds = max(span.total_seconds(), 0.0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    return " ".join(_in_units(round(seconds))[:2])


def relative(moment: datetime, now: datetime) -> str:
    parts = _in_units(int(abs((moment - now).total_seconds())))
    if not parts:
        return "now"
    return f"in {' '.join(parts[:2])}" if moment > now else f"{parts[0]} ago"


def clock(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def clip(text: object, length: int) -> str:
    whole = str(text)
    return whole if len(whole) <= length else whole[: length - 1] + "…"


def sentence(message: str) -> str:
    """An error's message, to stand on its own."""
    return f"{message[:1].upper()}{message[1:].rstrip('.')}."


def _in_units(seconds: int) -> list[str]:
    """From the largest unit that is not zero, down."""
    parts: list[str] = []
    for unit, size in UNITS:
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count} {unit}")
    return parts
