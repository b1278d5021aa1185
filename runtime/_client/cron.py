"""Checks a schedule's cron line and time zone before they are stored."""

import time

from perdure import _checks as check
from perdure.actors.timetable import NEVER, tick_after

LONGEST_LINE = 1024


def check_timetable(cron: str, tz: str) -> None:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    from cronsim import CronSimError

    check.as_bytes("cron", check.typed("cron", cron, str), LONGEST_LINE)
    try:
        ZoneInfo(check.name("tz", tz))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"there is no time zone {tz!r}; use a name like Europe/Paris") from None
    try:
        if tick_after(cron, tz, time.time()) == NEVER:
            raise CronSimError("No such date")
    except CronSimError as error:
        raise ValueError(
            f"{cron!r} is not a cron line that will ever be due ({error}); "
            "give minute, hour, day, month and weekday, as in '30 2 * * mon'"
        ) from None
