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
    """An error or a timeout spends one of `attempts`; a lost worker or host, one of `crashes`.

    The wait after attempt n is `delay * factor ** (n - 1)`, give or take the share `jitter`, and
    at most `max_delay`. Left at its default, `max_delay` does not cut a longer `delay` short.
    Errors of the classes `give_up_on` count as `NonRetryable`. With `exhausted="block"`, a step
    that would fail blocks its run instead. Two policies are equal if they behave alike.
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
    """Limits that all steps naming this queue share: `concurrency` at once, `rate` starts `per`.

    With `by="account"`, each account has these limits to itself.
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
