"""`system.kv`: reading the key-value store from a host."""

from typing import cast

from perdure._base import checks as check
from perdure._base.checks import MAX_KV_KEY_SIZE
from perdure._base.ops import Op, Pages, async_iterating, awaitable, blocking, iterating
from perdure._client.transport import Transport
from perdure.actors.protocol import queries

Pair = tuple[bytes, bytes]


class _KvCalls:
    """The operations behind `Kv` and `AsyncKv`."""

    def __init__(self, transport: Transport) -> None:
        self._port = transport

    def _get(self, key: bytes | str, *, account: str | None = None) -> Op[bytes | None]:
        """The value in `account`'s keyspace, or None."""
        get = queries.KvGet(check.optional_name("account", account), check.kv_key(key))
        return cast(bytes | None, (yield get))

    def _scan(self, prefix: bytes | str = "", *, account: str | None = None) -> Pages[Pair]:
        """The (key, value) pairs under `prefix`, in order."""
        account = check.optional_name("account", account)
        start = check.as_bytes("the prefix", prefix, MAX_KV_KEY_SIZE)
        last = None

        def fetch() -> Op[list[Pair] | None]:
            nonlocal last
            page: list[Pair] = yield queries.KvScan(account, start, last)
            last = page[-1][0] if page else None
            return page or None

        return Pages(fetch)


class Kv(_KvCalls):
    """A read-only view of the committed keys. Only steps write them, as effects."""

    get = blocking(_KvCalls._get)
    scan = iterating(_KvCalls._scan)


class AsyncKv(_KvCalls):
    """`Kv`, with awaitable methods."""

    get = awaitable(_KvCalls._get)
    scan = async_iterating(_KvCalls._scan)
