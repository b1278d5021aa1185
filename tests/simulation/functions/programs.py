"""The small language that generated workflows are written in, and the generator.

A block is a tuple of statements. One value, a checksum of all that came before, flows through it.
Each time that a statement is reached has a *place*, which no other in any run shares.
"""

import zlib
from typing import NamedTuple

ATTEMPTS = 3
INPUT_NAMES = "go", "stop"


class Declined(Exception):
    """The only error that a program raises or catches. Its argument is a place."""


def mix(value, *news):
    return zlib.crc32(repr((value, news)).encode())


class Program(NamedTuple):
    kind: str  # "plain" or "async" for a workflow function, or "step" for a graph's async step
    body: tuple
    rounds: int = 1


class Activity(NamedTuple):
    name: str  # of one in `releases.ACTIVITIES`
    fails: int = 0  # the attempts that fail first
    is_bare: bool = False  # it is not given the value, so it looks just like other calls
    blocks: bool = False  # it is a plain function, even if its caller is async
    is_large: bool = False  # its result is too large to come with its entry


class Once(NamedTuple):
    fails: bool


class Now(NamedTuple):
    pass


class Sleep(NamedTuple):
    seconds: float


class Wait(NamedTuple):
    names: tuple
    timeout: float | None


class Spin(NamedTuple):
    """Lets other branches run, with no durable call."""

    turns: int


class Emit(NamedTuple):
    pass


class Tag(NamedTuple):
    pass


class Spawn(NamedTuple):
    program: Program


class Child(NamedTuple):
    program: Program


class Raise(NamedTuple):
    pass


class Try(NamedTuple):
    body: tuple


class Loop(NamedTuple):
    turns: int
    body: tuple


class If(NamedTuple):
    """It chooses by whether the value is odd."""

    arms: tuple


class Patch(NamedTuple):
    """The first release has only the first arm. The second chooses with `patched`."""

    arms: tuple


class Fork(NamedTuple):
    """After an error, `gather` leaves the other branches running, and a group cancels them."""

    is_group: bool
    branches: tuple


class Race(NamedTuple):
    losers: str  # "cancel", "leave", or "join" once `then` is done
    branches: tuple
    then: tuple


IN_STEPS = {"activity": 8, "once": 2, "sleep": 2, "wait": 2, "spin": 1, "raise_": 0.3}
IN_FUNCTIONS = IN_STEPS | {"now": 1, "emit": 1.5, "tag": 1}
NESTED = {
    "step": {"try_": 1, "loop": 1, "if_": 0.5, "child": 1, "fork": 6},
    "plain": {"try_": 2, "loop": 2, "if_": 1, "child": 1.5, "spawn": 0.7, "patch": 2},
}
NESTED["async"] = NESTED["plain"] | {"fork": 5, "race": 7}
ACTIVITY_WEIGHTS = {"work": 5, "reserve": 4, "narrow": 2, "remote": 0.7, "slow": 0.5}


def random_program(chance, size=14, depth=3):
    kind = chance.choice(["plain", "plain", "async", "async", "async", "async", "step"])
    body = Generator(chance, kind, size).block(depth, chance.randint(2, 4))
    if chance.random() < 0.2:
        body += (Raise(),)
    return Program(kind, body, chance.choice([1, 1, 1, 1, 2]))


class Generator:
    """Each program leaves some kinds of statement out, so that the others meet more often."""

    def __init__(self, chance, kind, size):
        self._chance, self._kind, self._left = chance, kind, size
        simple = IN_STEPS if kind == "step" else IN_FUNCTIONS
        self._simple = self._some(simple) | {"activity": chance.choice([2, 8])}
        self._nested = self._some(NESTED[kind])

    def block(self, depth, length=None):
        return tuple(self._statement(depth) for _ in range(length or self._chance.randint(1, 2)))

    def _some(self, weights):
        return {name: weight for name, weight in weights.items() if self._chance.random() < 0.75}

    def _draw(self, weights):
        return self._chance.choices(list(weights), weights.values())[0]

    def _statement(self, depth):
        self._left -= 1
        may_nest = depth > 0 and self._left > 0
        name = self._draw(self._simple | self._nested if may_nest else self._simple)
        return getattr(self, name)(*([depth - 1] if name in self._nested else []))

    def _branches(self, depth):
        return tuple(self.block(depth) for _ in range(self._chance.randint(2, 3)))

    def activity(self):
        chance, name = self._chance, self._draw(ACTIVITY_WEIGHTS)
        fails = chance.choice([0] * 10 + [1, 1, 2, ATTEMPTS])
        is_bare = self._kind != "step" and chance.random() < 0.3
        blocks = self._kind == "plain" or chance.random() < 0.05
        return Activity(name, fails, is_bare, blocks, chance.random() < 0.15)

    def once(self):
        return Once(self._chance.random() < 0.1)

    def now(self):
        return Now()

    def sleep(self):
        return Sleep(self._chance.choice([-1, 0, 0.003, 0.5, 2]))

    def wait(self):
        names = self._chance.choice([INPUT_NAMES[:1], INPUT_NAMES[1:], INPUT_NAMES])
        return Wait(names, self._chance.choice([None, None, 0, 0.5, 5]))

    def spin(self):
        return Spin(0 if self._kind == "plain" else self._chance.choice([1, 3]))

    def emit(self):
        return Emit()

    def tag(self):
        return Tag()

    def raise_(self):
        return Raise()

    def spawn(self, depth):
        return Spawn(random_program(self._chance, 3, min(depth, 1)))

    def child(self, depth):
        return Child(random_program(self._chance, 3, min(depth, 1)))

    def try_(self, depth):
        last = self._chance.choice([(), (Raise(),), (self.activity()._replace(fails=ATTEMPTS),)])
        return Try(self.block(depth) + last)

    def loop(self, depth):
        self._left -= 3
        return Loop(self._chance.randint(2, 3), self.block(depth))

    def if_(self, depth):
        return If((self.block(depth), self.block(depth)))

    def patch(self, depth):
        return Patch(((self.activity(),), self.block(depth)))

    def fork(self, depth):
        branches = self._branches(depth)
        if self._kind == "step":  # it does not promise which error comes first
            branches = tuple((Try(branch),) for branch in branches)
        return Fork(self._chance.random() < 0.5, branches)

    def race(self, depth):
        losers = self._chance.choice(["cancel", "cancel", "leave", "join"])
        return Race(losers, self._branches(depth), self.block(0, 1))
