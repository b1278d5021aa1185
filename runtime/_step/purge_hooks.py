"""The steps that call the host's `purge_runner` and `gate_release`."""

from collections.abc import Callable

import msgspec

from perdure._define.purge_order import PurgeOrder
from perdure._step.context import Context
from perdure._step.outcomes import run_to_end
from perdure.storage.schema.purge_events import OrderRecord


def call_runner(purge_runner: Callable[[PurgeOrder], object], context: Context) -> None:
    record = msgspec.convert(context.input, OrderRecord)
    run_to_end(purge_runner(PurgeOrder(**msgspec.structs.asdict(record))))


def call_release(gate_release: Callable[[str, int], object], context: Context) -> None:
    record = msgspec.convert(context.input, OrderRecord)
    run_to_end(gate_release(record.account, record.job_id))
