"""How often, and how many at a time, steps are run."""

from dataclasses import dataclass
from typing import Literal

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure.actors.protocol.code import QueueSpec
from perdure.storage.exports import public
from perdure.storage.schema.graph import RetryPolicy

# It is told from a 60 that was given by its identity, so it is no literal, which might be shared.
DEFAULT_MAX_DELAY = float(60)


@public
@dataclass(frozen=True)
class Retry:
    """How often a step or an activity is tried, and how long the waits between are.

    The wait after attempt n is `delay * factor ** (n - 1)`. Two policies are equal if they behave
    alike.

    Attributes:
        attempts: How many executions may end in an error or a timeout.
        delay: The first wait.
        factor: How many times as long each further wait is.
        max_delay: The longest wait. Left at its default, it does not cut a longer `delay` short.
        jitter: The share by which a wait varies: 0.1 is up to 10% either way.
        crashes: How many executions may be lost with their worker or host.
        give_up_on: Errors of these classes count as `NonRetryable`.
        exhausted: With "block", what would fail blocks its run instead, until a person acts.
    """

    attempts: int = 3
    delay: Duration = 1.0
    factor: float = 2.0
    max_delay: Duration = DEFAULT_MAX_DELAY
    jitter: float = 0.1
    crashes: int = 5
    give_up_on: tuple[type[BaseException], ...] = ()
    exhausted: Literal["fail", "block"] = "fail"

    def __post_init__(self) -> None:
        self._stored()
        given: object = self.give_up_on
        kinds = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
        for kind in kinds:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(f"give_up_on takes exception classes, not {kind!r}")
        object.__setattr__(self, "give_up_on", kinds)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Retry) or type(other) is not type(self):
            return NotImplemented
        return (self._stored(), {*self.give_up_on}) == (other._stored(), {*other.give_up_on})

    def __hash__(self) -> int:
        return hash(self._stored())

    def __getstate__(self) -> dict[str, object]:
        """A pickle would lose the default's identity. Left out, it is read from the class again."""
        state = dict(vars(self))
        if state.get("max_delay") is DEFAULT_MAX_DELAY:
            del state["max_delay"]
        return state

    def _stored(self) -> RetryPolicy:
        delay = check.duration("delay", self.delay)
        longest = check.duration("max_delay", self.max_delay)
        return RetryPolicy(
            check.integer("attempts", self.attempts, 1),
            delay,
            check.number("factor", self.factor, 1.0),
            max(delay, longest) if self.max_delay is DEFAULT_MAX_DELAY else longest,
            check.number("jitter", self.jitter, 0.0, 1.0),
            check.integer("crashes", self.crashes, 1),
            check.one_of("exhausted", self.exhausted, ("fail", "block")) == "block",
        )


@public
@dataclass(frozen=True)
class Queue:
    """Limits that all steps and activities naming this queue share, over all runs.

    Attributes:
        name: Queues of one name are one queue.
        concurrency: The most executions at once.
        rate: The most starts in any `per` seconds, across restarts too.
        per: The period of `rate`.
        by: With "account", each account has these limits to itself.
    """

    name: str
    concurrency: int | None = None
    rate: int | None = None
    per: Duration = 1.0
    by: Literal["account"] | None = None

    def __post_init__(self) -> None:
        self._spec()

    def _spec(self) -> QueueSpec:
        check.time_limit("per", self.per)
        return QueueSpec(
            check.name("the queue's name", self.name),
            check.optional_count("concurrency", self.concurrency),
            check.optional_count("rate", self.rate),
            check.duration("per", self.per),
            self.by is not None and bool(check.one_of("by", self.by, ("account",))),
        )
