"""The floor: what this disk can commit, with no engine in the way."""

import os

import lmdb

from benchmarks.trial import Metrics, Trial, timed


def commit_rate(trial: Trial) -> Metrics:
    sync = getattr(os, "fdatasync", os.fsync)  # macOS has no fdatasync
    with (
        open(trial.directory / "page", "wb", buffering=0) as file,
        lmdb.open(str(trial.directory / "lmdb")) as database,
    ):

        def sync_page() -> None:
            os.pwrite(file.fileno(), os.urandom(4096), 0)
            sync(file.fileno())

        def commit_record() -> None:
            with database.begin(write=True) as transaction:
                transaction.put(b"key", os.urandom(64))

        syncing, _ = timed(lambda: [sync_page() for _ in range(trial.size)])
        committing, _ = timed(lambda: [commit_record() for _ in range(trial.size)])
    return {"syncs": trial.size / syncing, "commits": trial.size / committing}
