"""Becoming a directory's owner.

A worker takes longer to start than the engine does to load and open a store. So the first one is
launched as soon as the lock is held, and the engine is imported only then.
"""

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from perdure._executors.processes import ProcessExecutor
from perdure._host import lock
from perdure._host.config import OwnerConfig
from perdure.actors.protocol.commands import Register
from perdure.storage.backends.lmdb.directory import Directory

if TYPE_CHECKING:
    from perdure._host.owner import Owner


def claim(directory: Directory, config: OwnerConfig, code: Collection[Register]) -> "Owner | None":
    """Take the directory and recover its store, unless another has the lock."""
    if (held := lock.try_to_take(directory)) is None:
        return None
    with contextlib.ExitStack() as taken:
        taken.callback(lock.release, held)
        pool = config.executors.get("processes")
        if isinstance(pool, ProcessExecutor) and _uses_workers(code):
            taken.callback(pool._abandon_early_launch)
            pool._launch_early(held.descriptor)
        from perdure._host.owner import Owner

        return Owner(directory, held, config, code, taken)


def _uses_workers(code: Collection[Register]) -> bool:
    specs = (spec for each in code if each.code for spec in each.code.functions.values())
    return any(spec.executor == "processes" for spec in specs)
