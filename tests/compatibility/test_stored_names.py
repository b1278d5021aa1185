"""The names, numbers and field orders that are part of the stored formats."""

from typing import get_args

import lmdb
import msgspec
import pytest

from perdure import Continue, Workflow
from perdure.actors.run.machine.lifecycle import Lifecycle
from perdure.actors.run.machine.node import Node, Phase, Role
from perdure.actors.run.machine.state import SNAPSHOT_VERSION, Cancels, Frozen, OwedUndo
from perdure.storage.backends.memory import MemoryBackend
from perdure.storage.schema.events import (
    Attempts,
    AttemptState,
    EarlierCall,
    Entry,
    FailedUndo,
    Inherited,
    KeptUndo,
    PartialWork,
    RunEvent,
    Site,
    UndoCall,
    Verdict,
    Wait,
)
from perdure.storage.schema.graph import Graph, PackedGraph, RetryPolicy, StepSpec
from perdure.storage.schema.purge_events import OrderRecord, PurgeEvent
from perdure.storage.schema.records import (
    Account,
    Emission,
    Hooks,
    RunRecord,
    ScheduleRecord,
    Snapshot,
)
from perdure.storage.schema.values import ERROR, LIST, NONE, PICKLE, PLAIN, ErrorInfo
from perdure.storage.store import Counter, Store
from tests.support import DEADLINE

TABLES = """
    0 by_workflow, 1 gated, A hooks, B graphs, C workflows, D schedules, E ticks,
    F schedules_by_space, G purge_log, H purge_queue, I last_purge, J erased, K trash, L rates,
    M accounts, N ids, O serial, P timers, Q by_space, R closed, S counters, T counts, U by_status,
    V runs, W log, X sent, Y streams, Z kv, a snapshots, b blobs, c migration, d by_attribute,
    e stretches, f kept, g joins, h joins_by_run, u run_sets, v traffic, w changed
"""

# A run event's class gives `Event.kind` its name, so those names are pinned too.
RUN_EVENTS = {
    1: """RunStarted at graph input nonce priority gated_for queued_until scheduled_at inherited
        trace tags retry_of""",
    2: "RunBegan at",
    3: "RunPaused at",
    4: "RunResumed at",
    5: "RunBlocked at reason",
    6: "RunUnblocked at",
    7: "DeadlineMoved at by gated_for",
    8: "InputSent at name value",
    9: "ResultChosen at value in_flight by",
    10: "RunDecided at verdict call_id by",
    11: "CleanupBegan at",
    12: "RunClosed at",
    13: "RunTagged at tags",
    14: "SpawnsStored at slices",
    15: "SpawnsBuilt at",
    16: "CancelsDeferred at sent kill",
    17: "CancelsSent at count",
    20: "StepStarted at node worker",
    21: "StepProgressed at node done total note",
    22: "StepCompleted at node value",
    23: "StepSkipped at node reason",
    24: "StepFailed at node error",
    25: "StepRetrying at node error until spends_attempt",
    26: "StepLost at node reason counted alone",
    27: "StepContinued at node value until",
    28: "StepWaiting at node wait",
    29: "StepWoke at node",
    30: "InputReceived at node key name",
    31: "EntryRecorded at node key entry",
    32: "MapExpanded at node items",
    33: "EntryChanged at node key entry",
    34: "UndoRegistered at node key undo",
    35: "StepExhausted at node error",
    36: "StepSettled at node value key",
    37: "StepInherited at node round value",
}
PURGE_EVENTS = {
    1: "PurgeQueued at order place needs_runner needs_release",
    2: "PurgeStarted at",
    3: "RunnerCalled at",
    4: "RunnerReturned at",
    5: "AccountErased at space runs",
    6: "AccountSwept at",
    7: "PurgeAborted at error",
    8: "HoldReleased at",
    9: "PurgeEnded at release_error",
    10: "RunnerInterrupted at",
}
RECORDS = {
    ErrorInfo: "type message traceback",
    Verdict: "status result reason step error",
    Inherited: "result skipped items salt arguments",
    Wait: "key input until",
    Entry: "value child verdict site open attempts until error cancelled input born order",
    RetryPolicy: "attempts delay factor max_delay jitter crashes",
    StepSpec: "name after retry timeout lease undoable over collect",
    Graph: "workflow steps result max_concurrent timeout fail_fast on_finish",
    PackedGraph: "workflow digest encoded",
    OrderRecord: "account job_id reason principal expect_empty details compact",
    RunRecord: """number id workflow account space created_at status active serial_key caller
        stalled reason wake_at verdict closed_at quarantined tags parent retry_of retried""",
    Account: "space holders gated_since gated_before last_release",
    Emission: "step item round attempt execution value",
    ScheduleRecord: """id workflow cron tz input account missed overlap space seen_until next_at
        last_run""",
    Snapshot: "version records state",
    Hooks: "runner release",
    Site: "replayed digest label after inputs workflow nonce salt",
    EarlierCall: "site answer child must_match is_early place",
    PartialWork: "round state journal earlier inputs",
    KeptUndo: "place key undo result",
    FailedUndo: "number id step",
    Attempts: "policy state attempt losses error",
    UndoCall: "spec arguments is_async queue workflow",
}
SNAPSHOT_2 = {
    Frozen: """lifecycle nodes inbox children first_failure changes labels undos exhausted by_hand
        spawns cancels""",
    Cancels: "children kill",
    OwedUndo: "step undo result child has_begun",
    Lifecycle: """start timeout gated_for began_at paused blocked deadline held_since chosen
        ended_early_by verdict decided_at decided_by cleaning_up closed_at arguments_of""",
    Node: """step unmet role phase items map item argument running executions attempt losses alone
        round state journal last_input wait wait_order wake_at result error reason worker progress
        started_at ended_at kept_as exception last_answer accepted_until undo""",
}


def assert_begins_with(struct, names):
    fields = msgspec.structs.fields(struct)
    assert struct.__struct_config__.array_like
    assert [field.name for field in fields[: len(names)]] == names
    assert [field.name for field in fields[len(names) :] if field.required] == []


@pytest.mark.parametrize(
    ("union", "released"),
    [(RunEvent, RUN_EVENTS), (PurgeEvent, PURGE_EVENTS)],
    ids=["runs", "purges"],
)
def test_each_event_keeps_its_tag_and_a_new_field_goes_last_with_a_default(union, released):
    by_tag = {event.__struct_config__.tag: event for event in get_args(union)}
    for tag, words in released.items():
        name, *fields = words.split()
        assert by_tag[tag].__name__ == name
        assert_begins_with(by_tag[tag], fields)


@pytest.mark.parametrize("record", RECORDS)
def test_a_new_field_of_a_record_goes_last_with_a_default(record):
    assert_begins_with(record, RECORDS[record].split())
    assert record.__struct_config__.tag is None


def test_a_snapshot_of_version_2_keeps_its_layout():
    assert SNAPSHOT_VERSION == 2, "pin the new version's layout here, in place of the old"
    for struct, names in SNAPSHOT_2.items():
        assert_begins_with(struct, names.split())
    phases = (
        "PENDING READY WAITING RETRYING EXPANDED COMPLETED SKIPPED FAILED PASSED_OVER CANCELLED"
    )
    assert [Phase(number).name for number in range(10)] == phases.split()
    assert [Role(number).name for number in range(4)] == ["STEP", "UNDO", "FINISH", "CALL_UNDO"]
    assert " ".join(AttemptState(number).name for number in range(4)) == "DUE RUNNING BACKOFF LOST"


def test_each_table_keeps_its_byte():
    store = Store(backend := MemoryBackend())
    tables = dict(words.split() for words in TABLES.split(","))
    for name in tables.values():
        getattr(store, name).put(b"key", name)
    store.commit()
    found = {byte: msgspec.msgpack.decode(backend.get(byte.encode() + b"key")) for byte in tables}
    assert found == tables


def test_counters_and_codecs_keep_their_bytes():
    for name in (b"epoch", b"run", b"blob", b"space", b"job", b"place"):
        assert Counter(name).name == name.decode().upper()
    assert NONE + PICKLE + PLAIN + LIST + ERROR == b"npmle"


def test_the_files_of_a_directory_keep_their_names_and_their_meanings(open_system, directory):
    def files():
        return {file.name for file in directory.iterdir()}

    open_system().close()
    assert files() >= {"format", "data.mdb", "seal"} and "journal" not in files()
    assert (directory / "format").read_text().strip() == "2"

    (directory / "draft.mdb").write_text("a compaction that was cut short")
    open_system()
    assert files() >= {"format", "data.mdb", "journal", "owner.lock"}
    assert (directory / "owner.sock").is_socket()
    assert files().isdisjoint({"seal", "draft.mdb", "blank.mdb"})


def test_a_journal_key_is_the_round_the_call_its_occurrence_and_its_name(open_system, directory):
    def step(ctx):
        if ctx.round == 0:
            return Continue(ctx.once("a/memo", int))
        ctx.sleep(0.001)
        ctx.sleep(0.001, name="nap")
        ctx.sleep(0.001)
        ctx.wait("input")
        ctx.wait("input", timeout=DEADLINE)
        ctx.call(child)
        ctx.call(child, name="named")
        ctx.call(child)

    parent, child = Workflow("parent"), Workflow("child")
    parent.step(step, executor="threads")
    child.step(lambda ctx: None, executor="threads")
    system = open_system(child)
    run = system.start(parent)
    run.send("input")
    run.send("input")
    run.result(timeout=DEADLINE)
    system.close()

    # Read with none of Perdure's code: table W, run 1, and a body after two checksums.
    options = {"subdir": False, "lock": False, "readonly": True, "lib_version": 0}
    with lmdb.open(str(directory / "data.mdb"), **options) as env, env.begin() as transaction:
        log = [body for key, body in transaction.cursor() if key.startswith(b"W" + (1).to_bytes(8))]
    events = [event for body in log for event in msgspec.msgpack.decode(body[8:])]
    assert list(dict.fromkeys(event[3] for event in events if event[0] in (30, 31))) == [
        "0/once/0/a/memo",
        *("1/sleep/0/", "1/sleep/0/nap", "1/sleep/1/"),
        *("1/wait/0/input", "1/wait/1/input"),
        *("1/call/0/child", "1/call/0/named", "1/call/1/child"),
    ]
