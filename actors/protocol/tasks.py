"""What passes between the engine and a running step. Every message is serialisable."""

from enum import IntEnum
from hashlib import blake2b
from typing import Any, TypeAlias

from msgspec import Struct

from perdure.storage.schema.events import Entry, Verdict, Wait
from perdure.storage.schema.graph import PackedGraph
from perdure.storage.schema.values import ErrorInfo, Value


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


# From the engine to a step.


class Task(Message):
    """One execution of a step. `token` is its fence, and names it in every other message."""

    token: int
    workflow: str
    function: str  # a key of the workflow's code
    pace: str  # tasks that share it run the same code, so may take as long
    shares_loop: bool
    confirm: bool  # its start must commit before it runs
    step: str
    run_id: str
    account: str | None
    nonce: bytes
    input: Value
    results: dict[str, Value | None] = {}  # of its parents
    attempt: int = 1
    round: int = 0
    state: Value | None = None
    journal: dict[str, Entry] | None = None
    item: int | None = None
    argument: Value | None = None  # a map's item
    split: str | None = None  # instead of calling the function, split this step's result
    salt: int = 0
    outcome: Verdict | None = None  # set for clean-up
    scheduled_at: float | None = None
    trace: dict[str, str] | None = None
    is_async: bool = False
    run_number: int = 0  # never reused, unlike the id
    resumes: int = 0  # the token of an earlier task whose function is parked in its worker


class Answer(Message):
    token: int
    request: int
    value: Any = None
    refused: bool = False  # the execution may no longer do that, and should give up


class Cancelled(Message):
    token: int


Notice: TypeAlias = Answer | Cancelled


# How an execution ends.


class Ending(IntEnum):
    DONE = 0
    CONTINUE = 1
    SKIP = 2
    SUCCEED = 3
    FAIL = 4
    CANCEL = 5


class Spawn(Message):
    id: str
    workflow: PackedGraph | str
    input: bytes


class Effects(Message):
    writes: dict[bytes, bytes | None]
    reads: dict[bytes, bytes | None]  # a digest of what it saw at each key that it also writes
    spawns: list[Spawn]


def kv_digest(value: bytes | None) -> bytes | None:
    """Stands for what a step read, when its settlement checks that nobody has changed it."""
    return None if value is None else blake2b(value, digest_size=16).digest()


class Returned(Message):
    value: bytes
    ending: Ending = Ending.DONE
    effects: Effects | None = None
    reason: str = ""
    delay: float = 0.0


class Split(Message):
    items: list[bytes]


class Raised(Message):
    error: ErrorInfo
    retryable: bool = True
    retry_after: float | None = None


class Suspended(Message):
    wait: Wait
    parked: bool = False  # its worker keeps the function, for a later task to resume


class Missing(Message):
    """The step's code, or the class of a value, cannot be loaded."""

    reason: str
    traceback: str = ""  # for the log


class Lost(Message):
    """The execution ended without an outcome. It is `counted` unless it was a bystander."""

    reason: str
    counted: bool = True
    alone: bool = False


class Killed(Message):
    """Confirms `kill`."""

    alone: bool = False


class Recalled(Message):
    """The task was taken back before it began."""


Outcome: TypeAlias = Returned | Split | Raised | Suspended | Missing | Lost | Killed | Recalled


# What a step asks of its run. Each gets one Answer.


class ReadBlob(Message):
    blob: int


class ReadResult(Message):
    step: str


class ReadKey(Message):
    key: bytes


class ReadKeys(Message):
    prefix: bytes
    after: bytes | None


class ConfirmStart(Message):
    pass


class Remember(Message):
    key: str
    value: bytes


class TakeInput(Message):
    key: str
    name: str
    poll: bool


class CallChild(Message):
    key: str
    child: Spawn


Lookup: TypeAlias = ReadBlob | ReadResult | ReadKey | ReadKeys
Question: TypeAlias = Lookup | ConfirmStart | Remember | TakeInput | CallChild


# From a step to the engine.


class Began(Message):
    token: int
    worker: str


class Progressed(Message):
    token: int
    done: int | float | None
    total: int | float | None
    note: str | None


class Emitted(Message):
    token: int
    value: bytes


class Asked(Message):
    token: int
    request: int
    question: Question


class Ended(Message):
    token: int
    outcome: Outcome
    seconds: float = 0.0


Report: TypeAlias = Began | Progressed | Emitted | Asked | Ended
