"""Checks a store from its pages up to its runs.

The checks run on a temporary copy, so they neither change the store nor keep a host waiting.
"""

import contextlib
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

import perdure
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import on_sigterm
from perdure._host import lock
from perdure.actors.run import views
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import RunLog
from perdure.storage import run_index
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import Table, u64

STORE_FILES = ("data.mdb", "journal", "format", "seal")


class Findings(Struct):
    records: int = 0
    runs: int = 0
    problems: list[str] = []


def verify_store(directory: Directory) -> Findings:
    findings = Findings()
    with (
        on_sigterm(lambda: sys.exit(Exit.TERMINATED)),  # so that the copy is removed
        tempfile.TemporaryDirectory(prefix="perdure-verify-") as scratch,
    ):
        copy = Directory(scratch)
        try:
            _copy(directory, copy)
            with contextlib.closing(DirectoryBackend.open(copy)) as backend:
                findings.records = backend.verify()
                _check_contents(Store(backend), findings)
        except CorruptStore as error:
            findings.problems.append(str(error).replace(str(copy.path), str(directory.path)))
    return findings


def _copy(directory: Directory, copy: Directory) -> None:
    """Byte for byte or, since a file in use changes as it is read, through its owner."""
    lock.refuse_other_users(directory)
    if (held := lock.try_to_take(directory)) is None:
        with perdure.connect(directory.path) as client:
            client.backup(copy.path)
    else:
        try:
            for name in STORE_FILES:
                if (directory.path / name).exists():
                    shutil.copyfile(directory.path / name, copy.path / name)
        finally:
            lock.release(held)
    if not copy.holds_store():  # opening it would make a new store, which is always sound
        message = f"the host has another {copy.path.parent}; set TMPDIR to a folder that it shares"
        raise Problem(Exit.UNAVAILABLE, message)


def _check_contents(store: Store, findings: Findings) -> None:
    catalog, statuses = Catalog(store), Counter[str]()
    snapshots = set(store.snapshots.stored_keys())
    for key in store.runs.stored_keys():
        subject = f"run number {int.from_bytes(key)}"
        try:
            record = store.runs.require(key)
            if run_index.is_erased(store, record):
                continue
            subject = f"run {record.id!r}"
            findings.runs += 1
            statuses[record.status] += 1
            for problem in _check_run(store, catalog, record, has_snapshot=key in snapshots):
                findings.problems.append(f"{subject}: {problem}")
        except Exception as error:  # whatever stops a replay here would stop it in a host
            cause = error if isinstance(error, CorruptStore) else f"it does not replay ({error!r})"
            findings.problems.append(f"{subject}: {cause}")
    for table in vars(store).values():
        if isinstance(table, Table) and table not in (store.runs, store.log):
            for _ in table.scan():  # which decodes each record
                pass
    if statuses != Counter(run_index.count_by_status(store)):
        findings.problems.append("the counts by status do not match the runs")


def _check_run(
    store: Store, catalog: Catalog, record: RunRecord, *, has_snapshot: bool
) -> Iterator[str]:
    key = u64(record.number)
    state = RunLog(store, record.number).replay(catalog, use_snapshot=False)
    if any(found != key + u64(n) for n, found in enumerate(store.log.stored_keys(key))):
        yield "its log has a gap"
    elif not record.quarantined and state.status is not record.status:
        yield f"it is recorded as {record.status}, but its log leaves it {state.status}"
    elif has_snapshot:
        resumed = RunLog(store, record.number).replay(catalog)
        if views.info(record, resumed) != views.info(record, state):
            yield "its snapshot does not agree with its log"
    if store.ids.get(record.id.encode()) != record.number:
        yield "it cannot be found by its id"
    for event in views.history(state, RunLog(store, record.number).events()):
        if event.value is not None:
            store.fetch(key, event.value)
