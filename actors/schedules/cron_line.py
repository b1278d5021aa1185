"""Reads a cron line as crontab, Quartz, Spring, AWS, Kubernetes and the like write it.

Stored lines are read again for every tick, so a line that was once accepted must keep its meaning.
What could mean two things is refused, never guessed at.
"""

import re
from calendar import SATURDAY, SUNDAY, monthrange, weekday
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import lru_cache

from perdure.actors.schedules import cron_fields as fields
from perdure.actors.schedules.cron_fields import BadLine

USAGE = "give minute, hour, day, month and weekday, as in '30 2 * * mon'"
YEARS_SEARCHED = 50  # as many as cronsim searches

MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * SUN",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
    "@minutely": "* * * * *",
    "@every_minute": "* * * * *",
    "@secondly": "* * * * * *",
    "@every_second": "* * * * * *",
}

# What comes along when a line is pasted: quotes, invisible spaces and typographic dashes.
_PASTED = str.maketrans("\u2011\u2013\u2212", "---", "\"'`\u2018\u2019\u201c\u201d\u200b\ufeff")
_COMMENT = re.compile(r"(?<!\S)#(?![1-5]\s*$).*")  # "MON #2" is more likely a typo than a comment
_LEADING_ZONE = re.compile(r"(?:CRON_)?TZ\s*=\s*(\S+)\s+(.*)", re.I | re.S)
_TRAILING_ZONE = re.compile(r"UTC|GMT|[A-Z]\w+/[A-Z]\S+")
_WRAPPED = re.compile(r"cron\s*\((.*)\)", re.I | re.S)
# A command must look like one. Dropping a mistyped sixth field would shift the other five.
_SHELL = re.compile(r"(?<!\S)(/|--?)[a-z]|[.~]/|[a-z]\.[a-z]|[$&|>]", re.I)
_LIKE_A_FIELD = re.compile(r"[\d*?]|(SUN|MON|TUES?|WED(NES)?|THUR?S?|FRI|SAT(UR)?)(DAY)?L?\b", re.I)
_SPREAD = re.compile(r"(?<![^ ,])[HR](?![A-Z])|~")
_RELATIVE_DAY = re.compile(r"(?:L(?:-([12]?\d|30))?|(0?[1-9]|[12]\d|3[01]))(W?)$")


@dataclass(frozen=True)
class CronLine:
    """A parsed cron line.

    `expression` is six fields for cronsim, and `years` and `days` hold what cronsim cannot express.
    """

    expression: str
    zone: str | None
    years: tuple[int, ...]
    days: tuple[str, ...]

    @property
    def is_interval(self) -> bool:
        """Whether the minute or the hour begins with `*`, rather than naming a time of day."""
        return any(field.startswith("*") for field in self.expression.split()[1:3])

    def readings_after(self, start: datetime) -> Iterator[datetime]:
        """The local times after `start` that match, in order, with no time zone."""
        from cronsim import CronSim

        years = self.years or range(start.year, start.year + YEARS_SEARCHED + 1)
        readings = CronSim(self.expression, start)
        while reading := next(readings, None):
            today = reading.date()
            dates = (self._first_date(max(today, date(y, 1, 1))) for y in years if y >= today.year)
            if (due := next(filter(None, dates), None)) is None:
                return
            if due == today:
                yield reading
            else:
                eve = datetime.combine(due, time()) - timedelta(seconds=1)
                readings = CronSim(self.expression, eve)

    def _first_date(self, since: date) -> date | None:
        """The first date that `days` allows, from `since` to the end of its year."""
        if not self.days:
            return since
        months = range(since.month, 13)
        dates = (_date_of(term, since.year, month) for month in months for term in self.days)
        return min((each for each in dates if each and each >= since), default=None)


@lru_cache(maxsize=1024)
def parse(line: str) -> CronLine:
    """Parse a cron line, or raise `BadLine`.

    A malformed field may be left for cronsim to refuse.
    """
    text, zone = _COMMENT.sub("", line.translate(_PASTED)).strip(), None
    if found := _LEADING_ZONE.fullmatch(text):
        zone, text = found.groups()
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1].strip()
    words = _without_command(re.sub(r"\s*,\s*", ",", _expand_macro(text)))
    if zone is None and words and _TRAILING_ZONE.fullmatch(words[-1]):
        zone = words.pop()
    words = [word.upper() for word in words]
    if _SPREAD.search(" ".join(words[:5])):
        raise BadLine(
            "H, R and ~ leave the time to a hash or to chance in another scheduler; "
            "choose a number, as in '17 * * * *' for 'H * * * *'"
        )
    return _read_fields(words, zone, is_wrapped=wrapped is not None)


def _expand_macro(text: str) -> str:
    """Replace a macro such as `@daily` by its fields, and refuse those that name no time."""
    word = re.split(r"[\s(]", text, maxsplit=1)[0].lower()
    if word in MACROS:
        rest = text[len(word) :]
        if re.match(r"\s*[\d*?]|\s*[a-z]+$", rest, re.I) and rest.strip() not in ("UTC", "GMT"):
            raise BadLine(f"{word} takes no argument; {USAGE}")
        return MACROS[word] + rest
    if word == "@reboot":
        raise BadLine("@reboot names no time; call `start` where your program begins")
    if word in ("@every", "rate"):
        raise BadLine(
            f"{word} counts from when it was set, and a schedule follows the clock; "
            "write '*/5 * * * *' for every five minutes, or '0 */2 * * *' for every two hours"
        )
    if word == "at":
        raise BadLine("at() names one moment; call `start` with a `delay`")
    if word.startswith("@"):
        raise BadLine(f"{word} is none of {', '.join(MACROS)}")
    return text


def _without_command(text: str) -> list[str]:
    """The words of a line, less the command that follows the five fields of a crontab."""
    *words, rest = text.split(maxsplit=5) or [""]
    if len(words) < 5 or _LIKE_A_FIELD.match(rest) or not _SHELL.search(rest):
        return text.split()
    if len(rest.splitlines()) > 1:
        raise BadLine("it has several lines; make a schedule for each")
    return words


def _read_fields(words: list[str], zone: str | None, *, is_wrapped: bool) -> CronLine:
    """Work out which field is which among five, six or seven, and normalise each."""
    if not 5 <= len(words) <= 7:
        raise BadLine(f"it has {len(words)} fields; {USAGE}, and no command")
    lacks_seconds = len(words) == 5 or (len(words) == 6 and _ends_with_year(words, is_wrapped))
    second, minute, hour, day, month, weekdays, *year = ["0", *words] if lacks_seconds else words
    may_be_quartz = bool(year) or "?" in (day, weekdays)
    day, weekdays = ("*" if text == "?" else text for text in (day, weekdays))
    if is_wrapped and lacks_seconds and year:  # only AWS writes this
        weekdays = fields.QUARTZ_WEEKDAY.rewrite(weekdays)
    elif may_be_quartz:
        weekdays = fields.weekdays_in_any_dialect(weekdays)
    else:
        weekdays = fields.WEEKDAY.rewrite(weekdays)
    days = _relative_days(day, weekdays)
    expression = (
        fields.SECOND.rewrite(second),
        fields.MINUTE.rewrite(minute),
        fields.HOUR.rewrite(hour),
        "*" if days else fields.DAY.rewrite(day),
        fields.MONTH.rewrite(month),
        weekdays,
    )
    terms = year[0].split(",") if year and year != ["*"] else []
    years = sorted({each for term in terms for each in fields.YEAR.values(term)})
    return CronLine(" ".join(expression), zone, tuple(years), days)


def _ends_with_year(words: list[str], is_wrapped: bool) -> bool:
    """Whether six fields end with a year. Otherwise they begin with seconds."""
    if "?" in (words[3], words[5]):
        return False
    if "?" in (words[2], words[4]) or re.match(r"[12]\d{3}", words[5]):
        return True
    if is_wrapped or (words[5] == "*" and re.search("SUN|MON|TUE|WED|THU|FRI|SAT", words[4])):
        line = " ".join(words)
        raise BadLine(
            "six fields are ambiguous, since they may begin with seconds or end with a year; "
            f"write seven, as in '0 {line}' if the last is the year, or '{line} *' if not"
        )
    return False


def _relative_days(day: str, weekdays: str) -> tuple[str, ...]:
    """The terms of a day field that has one like `15W` or `L-3`, which cronsim does not know."""
    if not re.search(r"\dW|L-", day):
        return ()
    terms = tuple(day.split(","))
    if not all(map(_RELATIVE_DAY.fullmatch, terms)):
        raise BadLine(f"{day!r} is no day of the month; W and L- take one day, as in 15W or L-3")
    if weekdays != "*":
        raise BadLine(f"schedulers disagree on {day!r} beside a weekday; make the weekday '?'")
    return terms


def _date_of(term: str, year: int, month: int) -> date | None:
    """`L-3` is three days before the last. `W` moves to the month's nearest Monday to Friday."""
    before_last, number, to_workday = _RELATIVE_DAY.findall(term)[0]
    last = monthrange(year, month)[1]
    day = int(number) if number else last - int(before_last or 0)
    if not 1 <= day <= last:
        return None
    if to_workday and weekday(year, month, day) == SATURDAY:
        day += -1 if day > 1 else 2
    elif to_workday and weekday(year, month, day) == SUNDAY:
        day += 1 if day < last else -2
    return date(year, month, day)
