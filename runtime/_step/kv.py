"""A step's view of its account's committed keys."""

from perdure._base import checks as check
from perdure._base.checks import MAX_KV_KEY_SIZE
from perdure._base.ops import Op, Pages, Port, async_iterating, awaitable, blocking, iterating
from perdure._step.effects import LAST_KEY, Ledger
from perdure.actors.protocol import tasks

Pair = tuple[bytes, bytes]


class _KvReads:
    """The reads that `StepKv` and `AsyncStepKv` share."""

    def __init__(self, port: Port, ledger: Ledger) -> None:
        self._port = port
        self._ledger = ledger

    def _get(self, key: bytes | str) -> Op[bytes | None]:
        """The committed value, or None. The step's own effects do not show yet."""
        key = check.kv_key(key)
        value: bytes | None = yield tasks.ReadKey(key)
        self._ledger.note_read(key, value)
        return value

    def _scan(self, prefix: bytes | str = "") -> Pages[Pair]:
        """The committed (key, value) pairs under `prefix`, in order."""
        start = check.as_bytes("the prefix", prefix, MAX_KV_KEY_SIZE)
        last: bytes | None = None

        def fetch() -> Op[list[Pair] | None]:
            nonlocal last
            page = [(key, value) for key, value in (yield tasks.ReadKeys(start, last))]
            for key, value in page:
                self._ledger.note_read(key, value)
            last = page[-1][0] if page else LAST_KEY
            self._ledger.note_scan(start, last)
            return page or None

        return Pages(fetch)


class StepKv(_KvReads):
    """`ctx.kv`: the committed keys of the run's account."""

    get = blocking(_KvReads._get)
    scan = iterating(_KvReads._scan)


class AsyncStepKv(_KvReads):
    """`ctx.aio.kv`: the same reads, as awaitables."""

    get = awaitable(_KvReads._get)
    scan = async_iterating(_KvReads._scan)
