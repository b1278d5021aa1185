"""The fields of a cron line: their names, ranges and steps, rewritten as cronsim reads them."""

import re
from dataclasses import dataclass

_DAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE", "JULY"),
    *("AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(0*[1-9]\d*))?", re.ASCII)
_WEEKDAY_OF_MONTH = re.compile(r"(\w+?)(?:#?L|(#[1-5]))|L(\d)", re.ASCII)


class BadLine(ValueError):
    """Says why a cron line cannot be used, and what to write instead."""


@dataclass(frozen=True)
class Field:
    """One field of a cron line, such as the hour.

    Its values run from `low` to `high`. With a `period`, a range may wrap around, as in `22-2`.
    """

    title: str
    low: int
    high: int
    period: int | None
    names: tuple[str, ...] = ()

    def number(self, word: str) -> int:
        """The value of a number, or of a name that is written with three letters or more."""
        for value, name in enumerate(self.names, self.low):
            if len(word) >= 3 and name.startswith(word):
                return value
        if word.isdecimal() and self.low <= int(word) <= self.high:
            return int(word)
        raise self._refusal(word)

    def values(self, term: str) -> list[int]:
        """What `*`, `a` or `a-b` stands for, with or without a `/step`. A range may wrap around."""
        if not (found := _RANGE.fullmatch(term)):
            raise self._refusal(term)
        start, end, step = found.groups()
        first = self.number(start) if start else self.low
        last = self.number(end) if end else self.high if step or not start else first
        period = self.period or self.high
        if last < first and self.period is None:
            raise self._refusal(term)
        steps = range(first, last + 1 + (period if last < first else 0), int(step or 1))
        return [self.low + (value - self.low) % period for value in steps]

    def rewrite(self, text: str) -> str:
        """The field with numbers for its names and ranges. Other terms are left to cronsim."""
        return ",".join(map(self._rewrite_term, text.split(",")))

    def _rewrite_term(self, term: str) -> str:
        if term.startswith("/"):
            return f"*{term}"
        # A leading star stays, since it says how days combine and what a change of time does.
        if term.startswith(("*", "L")) or not _RANGE.fullmatch(term):
            return term
        return ",".join(map(str, self.values(term)))

    def _refusal(self, text: str) -> BadLine:
        names = f", or names such as {self.names[1][:3]}" if self.names else ""
        return BadLine(f"{text!r} is no {self.title}; use {self.low} to {self.high}{names}")


class Weekday(Field):
    """The weekday field. `low` is Sunday's number in the input; in the output it is always 0."""

    def _rewrite_term(self, term: str) -> str:
        if term == "L":  # Quartz's last day of the week
            return "6"
        if found := _WEEKDAY_OF_MONTH.fullmatch(term):
            return f"{(self.number(found[1] or found[3]) - self.low) % 7}{found[2] or 'L'}"
        return super()._rewrite_term(term)

    def values(self, term: str) -> list[int]:
        return sorted(value - self.low for value in super().values(term))


SECOND = Field("second", 0, 59, 60)
MINUTE = Field("minute", 0, 59, 60)
HOUR = Field("hour", 0, 23, 24)
DAY = Field("day of the month", 1, 31, 31)
MONTH = Field("month", 1, 12, 12, _MONTHS)
WEEKDAY = Weekday("weekday", 0, 7, 7, _DAYS)
QUARTZ_WEEKDAY = Weekday("weekday", 1, 7, 7, _DAYS)
YEAR = Field("year", 1970, 2199, None)


def weekdays_in_any_dialect(text: str) -> str:
    """The rewritten weekday field, provided that crontab and Quartz do not disagree on it."""
    in_crontab = WEEKDAY.rewrite(text)
    try:
        in_quartz = QUARTZ_WEEKDAY.rewrite(text)
    except BadLine:  # it has a 0, which Quartz has not
        return in_crontab
    if set(in_crontab.split(",")) != set(in_quartz.split(",")):
        raise BadLine(
            f"the weekday {text!r} is ambiguous beside a '?' or a year, since Quartz and AWS count "
            "from Sunday as 1, and crontab and Spring from Monday as 1; write "
            f"{_named(in_quartz)} for the first meaning, or {_named(in_crontab)} for the second"
        )
    return in_crontab


def _named(weekdays: str) -> str:
    return re.sub(r"(?<![^,])[0-6]", lambda day: _DAYS[int(day[0])][:3], weekdays)
