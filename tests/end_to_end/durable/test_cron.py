"""The spellings of a cron line. The clock begins on Wednesday 1 January 2031."""

import random
import re
import time
from datetime import UTC, datetime
from itertools import islice

import pytest
from cronsim import CronSim, CronSimError

from perdure.actors.schedules.timetable import tick_after
from tests.end_to_end.durable.support import at
from tests.end_to_end.durable.test_schedules import job, move, ticks

SPELLINGS = {
    "0 0 1 1 *": ["@yearly", "@annually", "0 0 1 January *"],
    "0 0 1 * *": ["@monthly", "0 0 0 1 * ?", "cron(0 0 1 * ? *)"],
    "0 0 * * 0": ["@weekly", "0 0 * * 7", "0 0 ? * 0", "0 0 * * Sunday", "cron(0 0 ? * 1 *)"],
    "0 0 * * *": ["@daily", "@MIDNIGHT", "@daily /usr/bin/backup", "0 0 0 ? * 1-7", "@daily UTC"],
    "0 * * * *": ["@hourly", "0 0 * * * ? *", "0 * * * ? *"],
    "*/5 * * * *": ["0/5 * * * *", "0 0/5 * * * ?", "0 /5 * ? * * *", "cron('*/5 * * * *')"],
    "0 9 * * 1-5": [
        "0 9 ? * MON-FRI",
        "0 0 9 ? * monday-Friday",
        "cron(0 9 ? * 2-6 *)",
        "0 9 * * Mon, Tues, Wed, Thurs, Fri",
        "\ufeff\u201c0\u00a09\t*  * 1\u20135\u201d\r\n",
        '"0 9 * * 1-5"  # it\'s for the office',
        "# at nine\n0 9 * * 1-5",
        "0 9 * * 1-5 root cd /srv && ./report 5 > /dev/null 2>&1",
        "0 9 * * 1-5 python report.py",
        "0 9 * * MON-FRI 2031-2040",
    ],
    "0 22,0,2 * 11,12,1,2 5,6,0,1": ["0 22-2/2 * NOV-FEB FRI-MON", "0 22-3/2 * 11-2 5-1"],
    "0 0 30,31,1,2 * *": ["0 0 30-2 * *"],
    "5 * * * *": ["5-5/7 * * * *"],
    "0 0 * * 6": ["0 0 0 ? * L"],
    "0 0 * * 5L": ["0 0 0 ? * FRIL", "0 0 * * L5", "0 0 * * fri#L", "cron(0 0 ? * 6L *)"],
    "0 0 * * 5#3": ["0 0 0 ? * Friday#3", "cron(0 0 ? * 6#3 *)"],
    "0 0 LW * *": ["0 0 0 LW * ?", "0 0 L-0W * *"],
}


def first_ticks(line, count, since="2031-01-01T00:00Z"):
    found = [at(since).timestamp()]
    for _ in range(count):
        found.append(tick_after(line, "UTC", found[-1]))
    return [datetime.fromtimestamp(tick, UTC) for tick in found[1:]]


@pytest.mark.parametrize("plain", SPELLINGS)
def test_a_spelling_means_what_it_does_elsewhere_and_is_shown_as_given(system, clock, plain):
    expected = list(islice(CronSim(plain, at("2031-01-01T00:00Z")), 30))
    for line in SPELLINGS[plain]:
        system.schedule("job", job, line)
        assert [(each.cron, each.next_at) for each in system.schedules()] == [(line, expected[0])]
        assert first_ticks(line, 30) == expected, line


@pytest.mark.parametrize(
    ("line", "days"),
    [
        ("0 0 0 15W * ?", "2031-01-15 2031-02-14 2031-03-14"),
        ("0 0 1W 2,3,6 *", "2031-02-03 2031-03-03 2031-06-02"),  # never into the month before
        ("0 0 31W 2,8 *", "2031-08-29 2032-08-31"),  # nor into the next
        ("0 0 L-2,1 * *", "2031-01-29 2031-02-01 2031-02-26"),
        ("0 0 L-28 2 *", "2032-02-01 2036-02-01"),
        ("0 0 0 1 1 ? 2033/2", "2033-01-01 2035-01-01"),
        ("cron(0 0 L-1W 3 ? 2031,2150)", "2031-03-31 2150-03-30"),
    ],
)
def test_days_near_a_weekend_or_the_months_end_and_years(line, days):
    assert [f"{tick:%F}" for tick in first_ticks(line, len(days.split()))] == days.split()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("0 0 9 ? * 2", "from Sunday as 1.*write MON for the first meaning, or TUE"),
        ("0 9 ? * 6#3", "write FRI#3 for the first meaning, or SAT#3"),
        ("0 0 9 * * 6L 2040", "write FRIL for the first meaning, or SATL"),
        ("0 0 9 ? * MON/2", "write MON,WED,FRI for the first meaning, or SUN,MON,WED,FRI"),
        ("30 9 * * MON *", r"seconds or end with a year; write seven, as in '0 30 9 \* \* MON \*'"),
        ("cron(0 12 * * * *)", "seconds or end with a year"),
        ("@reboot", "call `start`"),
        ("@every 5m", "follows the clock"),
        ("rate(5 minutes)", "follows the clock"),
        ("at(2031-01-01T09:00:00)", "`delay`"),
        ("@fortnightly", "none of @yearly"),
        ("@daily 9", "takes no argument"),
        ("@daily mon", "takes no argument"),
        ("H/15 * * * *", "choose a number"),
        ("0~30 * * * *", "choose a number"),
        ("0 0 9 * * MONN", "'MONN' is no weekday"),
        ("0 9 * * 1 #2", "day-of-week"),
        ("0 0 9 * * Monday|Friday", "weekday|day-of-week"),
        ("0 5 * * * /bin/a\n0 6 * * * /bin/b", "several lines"),
        ("0 0 15W * MON", "disagree"),
        ("0 0 1-5W * *", "take one day"),
        ("0 0 31W 2 *", "ever be due"),
        ("0 0 0 1 1 ? 2020", "ever be due"),
        ("0 0 0 1 1 ? 2041-2040", "no year"),
        ("0 9 * * * Europe/Pariss", "no time zone"),
    ],
)
def test_what_is_ambiguous_or_cannot_be_honoured_is_refused_with_advice(system, line, advice):
    with pytest.raises(ValueError, match=advice):
        system.schedule("job", job, line)
    assert system.schedules() == []


@pytest.mark.parametrize(
    "line",
    ["CRON_TZ=Asia/Tokyo 0 18 * * *", "TZ='Asia/Tokyo'\n0 18 * * *", "0 18 * * * Asia/Tokyo"],
)
def test_a_line_may_name_its_time_zone(system, clock, line):
    system.schedule("job", job, line)
    with pytest.raises(ValueError, match="give one"):
        system.schedule("job", job, line, tz="Europe/Paris")
    [listed] = system.schedules()
    assert (listed.cron, listed.tz, listed.next_at) == (line, "Asia/Tokyo", at("2031-01-01T09:00Z"))


def test_a_macro_is_an_interval_through_daylight_saving(system, clock):
    clock.set("2031-10-25T23:30Z")
    system.schedule("job", job, "CRON_TZ=Europe/Paris @hourly", missed="all", overlap="allow")
    move(system, clock, "2031-10-26T02:30Z")
    assert ticks(system) == ["00:00", "01:00", "02:00"]


def test_a_host_still_starts_after_its_schedules_last_year(open_system, clock, monkeypatch):
    line = "0 0 9 15W * ? 2031"
    monkeypatch.setattr(time, "time", clock.now)
    with open_system() as system:
        system.schedule("job", job, line)
    clock.set("2032-06-01T00:00Z")
    system = open_system()
    system.schedule("job", job, line)
    assert [each.next_at for each in system.schedules()] == [None]
    assert ticks(system, "%F") == ["2031-12-15"]
    with pytest.raises(ValueError, match="ever be due"):
        system.schedule("another", job, line)


def test_every_line_that_cronsim_reads_keeps_its_meaning():
    """Such lines are in stores already."""
    chance, compared = random.Random(1), 0
    shapes = ["*", "*", "*/N", "N", "N-N", "N/N", "N-N/N", "N,N", "N,*/N", "N/N/N"]
    own = {3: ["L", "lw", "L,N"], 4: ["feb-Oct", "JUL/N"], 5: ["NL", "N#N", "Mon/N", "sun-N", "7"]}

    def field(index):
        shape = chance.choice(shapes + own.get(index, []))
        return re.sub(r"(?<![A-Z])N", lambda _: str(chance.randrange(8)), shape)

    for _ in range(2000):
        line = " ".join(map(field, range(chance.randrange(2), 6)))
        if re.search(r"(\d)-\1/", line):
            continue  # cronsim 2.7 misreads a range of one with a step; SPELLINGS pins that
        try:
            expected = list(islice(CronSim(line, at("2031-01-01T00:00Z")), 4))
        except CronSimError:
            continue
        assert first_ticks(line, len(expected)) == expected, line
        compared += 1
    assert compared > 400
