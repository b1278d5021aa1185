"""When a cron line is due in a time zone.

A reading is a local time as a wall clock shows it. cronsim finds the readings that match, and this
module turns them into Unix times. Given a zone itself, cronsim skips ticks or loops for ever where
a daylight saving change does not fall on the hour.

A time of day, such as `30 2 * * *`, is due once: the first time if the clock shows it twice, or
right after the jump if the clock skips it. An interval, whose minute or hour begins with `*`, is
due whenever the wall clock matches.
"""

import math
from bisect import bisect_right
from datetime import datetime, timedelta, tzinfo

NEVER = math.inf


def tick_after(cron: str, tz: str, since: float) -> float:
    """The first tick after `since`, or `NEVER`. Every tick is on a whole second."""
    from zoneinfo import ZoneInfo

    from perdure.actors.schedules.cron_line import parse

    line, zone = parse(cron), ZoneInfo(tz)
    is_interval = line.is_interval

    def first_from(start: datetime) -> float:
        for reading in line.readings_after(start):
            ticks = _instants(reading, zone) if is_interval else [_first_instant(reading, zone)]
            for tick in ticks:
                if tick > since:
                    return tick
        return NEVER

    now = datetime.fromtimestamp(int(since), zone).replace(tzinfo=None)
    # If the clock is about to go back, readings before this one are still to come.
    goes_back = timedelta(seconds=_instants(now, zone)[-1] - int(since))
    return min(map(first_from, {now, now - goes_back}))


def last_tick(cron: str, tz: str, first: float, until: float) -> float:
    """The last tick up to `until`, given that `first` is one. It is found by binary search."""
    seconds = range(int(first), int(until))
    followed = bisect_right(seconds, until, key=lambda second: tick_after(cron, tz, second))
    return tick_after(cron, tz, seconds[followed - 1]) if followed else first


def count_ticks(cron: str, tz: str, first: float, before: float, most: int) -> int:
    """How many ticks come before `before`, from the tick `first` on. It stops at `most`."""
    count, tick = 0, first
    while tick < before and count < most:
        count, tick = count + 1, tick_after(cron, tz, tick)
    return count


def _instants(reading: datetime, zone: tzinfo) -> list[float]:
    """The Unix times at which the wall clock shows `reading`: one, two or none."""
    early, late = (reading.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    return sorted({early, late}) if early <= late else []


def _first_instant(reading: datetime, zone: tzinfo) -> float:
    """The first Unix time with this reading or, if the clock skips it, the end of the jump."""
    while not (instants := _instants(reading, zone)):
        reading = reading.replace(second=0) + timedelta(minutes=1)
    return instants[0]
