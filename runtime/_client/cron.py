"""Checks a schedule's cron line and time zone before they are stored."""

import time

from perdure._base import checks as check
from perdure._base.ops import Op
from perdure.actors.protocol import queries
from perdure.actors.schedules.timetable import NEVER, tick_after

LONGEST_LINE = 1024


def check_timetable(schedule_id: str, cron: str, tz: str) -> Op[str]:
    """Raise `ValueError` unless the cron line will ever be due, and give its time zone.

    That is the zone which the line names, or else `tz`.
    """
    from cronsim import CronSimError

    from perdure.actors.schedules.cron_fields import BadLine
    from perdure.actors.schedules.cron_line import USAGE, parse

    check.as_bytes("cron", cron, LONGEST_LINE)
    try:
        line = parse(cron)
        zone = _zone(check.name("tz", tz), line.zone)
        if tick_after(cron, zone, time.time()) != NEVER:
            return zone
        cause = "no such date is still to come"
    except BadLine as error:
        raise ValueError(f"{cron!r} is not a cron line that can be used: {error}") from None
    except CronSimError as error:
        cause = str(error)
    else:
        # A host declares its schedules at every start, and must still start after their last year.
        for old in (yield queries.ListSchedules()) if line.years else ():
            if (old.id, old.cron, old.tz) == (schedule_id, cron, zone):
                return zone
    raise ValueError(f"{cron!r} is not a cron line that will ever be due ({cause}); {USAGE}")


def _zone(tz: str, in_line: str | None) -> str:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    if in_line is not None and tz not in ("UTC", in_line):
        raise ValueError(f"the cron line names the time zone {in_line!r} and tz {tz!r}; give one")
    zone = in_line or tz
    try:
        ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"there is no time zone {zone!r}; use a name like Europe/Paris") from None
    return zone
