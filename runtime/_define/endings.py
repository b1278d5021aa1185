"""What a step returns in order to do more than complete. Its effects commit with each."""

from dataclasses import dataclass
from typing import Any

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure.storage.exports import public


@public
@dataclass(frozen=True)
class Continue:
    """Run this step or workflow function again after `delay`, as its next round.

    That round has an empty journal, new keys and all its attempts, and finds `state` in
    `ctx.state`.
    """

    state: Any = None
    delay: Duration = 0

    def __post_init__(self) -> None:
        check.duration("delay", self.delay)


@public
@dataclass(frozen=True)
class Succeed:
    """Make `value` the run's result. Steps that are not running are skipped."""

    value: Any = None


@dataclass(frozen=True)
class _WithReason:
    """An ending that carries a text and no value."""

    reason: str = ""

    def __post_init__(self) -> None:
        check.typed("reason", self.reason, str)


@public
class Skip(_WithReason):
    """Skip this step on purpose. The steps after it run."""


@public
class Fail(_WithReason):
    """Fail this step, with no retry."""


@public
class Cancel(_WithReason):
    """Cancel the run."""
