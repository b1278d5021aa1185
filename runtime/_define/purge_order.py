"""What a caller asks of a purge."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import msgspec

from perdure._base import checks as check
from perdure.storage.exports import public
from perdure.storage.schema.purge_events import OrderRecord
from perdure.storage.schema.values import MAX_ERROR_TEXT


@public
@dataclass(frozen=True)
class PurgeOrder:
    """What a purge is asked to do, which is also what `purge_runner` is given.

    `job_id` comes from `system.purges.next_job_id()`. The rest is as in `Client.purge`.
    """

    account: str
    job_id: int
    _: KW_ONLY
    reason: str = ""
    principal: str = ""
    expect_empty: bool = False
    details: Any = None
    compact: bool = False

    def __post_init__(self) -> None:
        record = self._record()
        # The order reads as it will be stored, and does not keep a huge text alive.
        object.__setattr__(self, "reason", record.reason)
        object.__setattr__(self, "principal", record.principal)

    def _record(self) -> OrderRecord:
        return OrderRecord(
            check.name("account", self.account),
            check.integer("job_id", self.job_id, 1),
            check.text("reason", self.reason),
            check.text("principal", self.principal),
            check.typed("expect_empty", self.expect_empty, bool),
            _as_json_data(self.details),
            check.typed("compact", self.compact, bool),
        )


def _as_json_data(details: Any) -> Any:
    import json  # here, since every host imports this module

    try:
        text = json.dumps(details, allow_nan=False)
        msgspec.msgpack.encode(data := json.loads(text))  # a huge integer would fail its commit
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise TypeError(f"details must be plain JSON data: {error}") from None
    check.as_bytes("details", text, MAX_ERROR_TEXT)
    return data
