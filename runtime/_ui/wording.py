"""Template filters that format numbers, times and long texts."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from perdure._client import display
from perdure.actors.protocol.views import StepInfo, StepStatus

UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(span: timedelta) -> str:
    """A duration in at most two units, such as "3 min 20 s"."""
    seconds = max(span.total_seconds(), 0.0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    return " ".join(_in_units(round(seconds)))


def relative(moment: datetime, now: datetime) -> str:
    """A time such as "in 2 h 5 min" or "3 d ago"."""
    parts = _in_units(int(abs((moment - now).total_seconds())))
    if not parts:
        return "now"
    return f"in {' '.join(parts)}" if moment > now else f"{parts[0]} ago"


def clock(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def local_clock(moment: datetime, zone: str) -> str:
    """The time in a schedule's own zone, or in UTC if this machine does not know that."""
    try:
        return f"{moment.astimezone(ZoneInfo(zone)):%a %Y-%m-%d %H:%M %Z}"
    except (LookupError, ValueError, OSError):
        return f"{moment:%a %Y-%m-%d %H:%M} UTC"


def clip(text: object, length: int) -> str:
    whole = str(text)
    return whole if len(whole) <= length else whole[: length - 1] + "…"


def sentence(message: str) -> str:
    """An error's message with a capital and a full stop."""
    return f"{message[:1].upper()}{message[1:].rstrip('.')}."


def awaited(steps: Iterable[StepInfo], now: datetime) -> str:
    """What a run waits for, in a line."""
    waits = [f"{step.name} {wait}" for step in steps if (wait := _wait_of(step, now))]
    return f"{waits[0]}, and {len(waits) - 1:,} more" if len(waits) > 1 else "".join(waits)


def _wait_of(step: StepInfo, now: datetime) -> str | None:
    waits = (StepStatus.WAITING, StepStatus.RETRYING)
    if items := sum((step.items or {}).get(status, 0) for status in waits):
        return f"waits on {counted(items, 'item')}"
    if step.reason == display.INTERRUPTED:
        return "was interrupted when its host stopped"
    if step.status not in waits or display.waits_for_activity(step):
        return None
    if display.needs_person(step):
        return "waits for a person"
    if step.waiting_for:
        return f"needs {step.waiting_for}"
    if step.wake_at is None:
        return "waits for a child run"
    return f"{'wakes' if step.status == 'waiting' else 'retries'} {relative(step.wake_at, now)}"


def _in_units(seconds: int) -> list[str]:
    """The largest unit that is not zero, and the next one unless that is zero."""
    parts: list[str] = []
    for unit, size in UNITS:
        count, seconds = divmod(seconds, size)
        if parts:
            return [*parts, f"{count} {unit}"] if count else parts
        if count:
            parts.append(f"{count} {unit}")
    return parts
