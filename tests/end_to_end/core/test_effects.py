"""Writes that commit with their step, and reads of what has committed."""

import copy
import pickle

import pytest

from perdure import (
    MAX_KV_VALUE_SIZE,
    Cancel,
    ConflictingEffect,
    Continue,
    EffectsHandle,
    EffectsSealed,
    Fail,
    ReservedKey,
    Retry,
    Skip,
    Succeed,
    ValueTooLarge,
)
from tests.end_to_end.core.tools import (
    AT_ONCE,
    HOUR,
    ask,
    fail,
    failure,
    hold,
    on_each_executor,
    result,
    settled,
    single,
)
from tests.support import eventually


def write(system, pairs, account=None):
    def put_all(ctx):
        for key, value in ctx.input.items():
            ctx.effects.delete(key) if value is None else ctx.effects.put(key, value)

    result(system.start(single(put_all, "write"), pairs, account=account))


@on_each_executor
def test_effects_commit_with_every_kind_of_return(system, executor):
    def end(ctx):
        ctx.effects.put(ctx.run_id, "written")
        return ctx.input

    endings = ["plain", Continue(delay=HOUR), Skip(), Succeed(1), Fail("no"), Cancel("no")]
    runs = system.start_many(single(end, executor=executor), endings)
    for run in runs:
        eventually(lambda run=run: run.status != "running")
        assert system.kv.get(run.id) == b"written"


@pytest.mark.parametrize("then", [fail, ask, lambda ctx: lambda: "cannot be pickled"])
def test_effects_are_dropped_when_the_step_raises_or_suspends(system, then):
    run = system.start(single(lambda ctx: ctx.effects.put("k", "v") or then(ctx)))
    assert settled(run).status in ("failed", "waiting")
    assert list(system.kv.scan()) == []


def test_only_the_effects_of_the_attempt_that_settles_count(system):
    def flaky(ctx):
        ctx.effects.put(f"attempt {ctx.attempt}", "")
        return ctx.attempt == 3 or fail(ctx)

    result(system.start(single(flaky, retry=AT_ONCE)))
    assert list(system.kv.scan()) == [(b"attempt 3", b"")]


def test_no_one_sees_an_effect_before_its_step_settles(system, signals):
    def writer(ctx):
        ctx.effects.put("k", "v")
        hold(ctx, signals)
        return ctx.kv.get("k"), list(ctx.kv.scan())

    run = system.start(single(writer))
    signals.wait("began")
    system.flush()
    assert system.kv.get("k") is None
    signals.set("go")
    assert (result(run), system.kv.get("k")) == ((None, []), b"v")


def test_text_is_utf8_and_reads_give_bytes(system):
    write(system, {"é": "ü", b"\xff\0": b"\0", "empty": "", "gone": "soon"})
    write(system, {"gone": None, "never there": None})
    assert system.kv.get("é".encode()) == "ü".encode()
    assert dict(system.kv.scan()) == {"é".encode(): b"\xc3\xbc", b"\xff\0": b"\0", b"empty": b""}


@on_each_executor
def test_a_scan_gives_all_under_its_prefix_in_order(system, executor):
    under = [(b"b\xff%05d" % number, b"%d" % number) for number in range(2_500)]
    write(system, dict(reversed(under)) | {"a": "before", "b": "shorter", "c": "after"})
    assert list(system.kv.scan(b"b\xff")) == under
    wf = single(lambda ctx: list(ctx.kv.scan(b"b\xff")), executor=executor)
    assert result(system.start(wf)) == under


def test_each_account_has_its_own_keyspace_and_runs_with_none_share_one(system):
    accounts = [None, "a", "ab", "None"]
    for account in accounts:
        write(system, {"k": repr(account)}, account)
    read = single(lambda ctx: list(ctx.kv.scan()))
    for account in accounts:
        own = [(b"k", repr(account).encode())]
        assert list(system.kv.scan(account=account)) == own
        assert result(system.start(read, account=account)) == own
    assert (system.kv.get("k", account="new"), list(system.kv.scan(account="new"))) == (None, [])


@on_each_executor
def test_concurrent_increments_lose_no_update_and_cost_nothing(open_system, executor):
    def increment(ctx):
        ctx.effects.put("count", str(int(ctx.kv.get("count") or 0) + 1))

    system = open_system(workers=3)
    wf = single(increment, retry=Retry(attempts=1, crashes=1), executor=executor)
    for run in system.start_many(wf, range(40)):
        result(run)
    assert system.kv.get("count") == b"40"


def by_get(ctx):
    return ctx.kv.get("dir/k")


def by_scan(ctx):
    return dict(ctx.kv.scan("dir/")).get(b"dir/k")


def by_scan_left_early(ctx):
    return dict([next(ctx.kv.scan("dir/"))]).get(b"dir/k")


@pytest.mark.parametrize("read", [by_get, by_scan, by_scan_left_early])
@pytest.mark.parametrize(("old", "new"), [(None, b"new"), (b"old", b"new"), (b"old", None)])
def test_a_step_that_read_a_key_changed_since_runs_again(system, signals, read, old, new):
    def append(ctx):
        seen = read(ctx)
        hold(ctx, signals)
        read(ctx)  # a later look does not make the first one current
        ctx.effects.put("dir/k", (seen or b"") + b"+")

    write(system, {"dir/k": old, "dir/z": "last"})
    run = system.start(single(append))
    signals.wait("began")
    write(system, {"dir/k": new})
    signals.set("go")
    result(run)
    assert (system.kv.get("dir/k"), signals.count("began")) == ((new or b"") + b"+", 2)


def test_keys_that_are_only_read_or_only_written_never_conflict(system, signals):
    def blind(ctx):
        ctx.kv.get("read")
        list(ctx.kv.scan("elsewhere"))
        hold(ctx, signals)
        ctx.effects.put("written", "mine")

    run = system.start(single(blind))
    signals.wait("began")
    write(system, {"read": "changed", "written": "theirs"})
    signals.set("go")
    result(run)
    assert (system.kv.get("written"), signals.count("began")) == (b"mine", 1)


def check_each_call(effects):
    effects.put("put", "first")
    effects.put("put", "last")
    effects.delete("deleted")
    effects.delete("deleted")
    effects.put("workflow", "not the prefix")
    for error, call, *arguments in [
        (ReservedKey, effects.put, "workflow/x", ""),
        (ReservedKey, effects.delete, b"workflow/"),
        (ValueTooLarge, effects.put, "k", bytes(MAX_KV_VALUE_SIZE + 1)),
        (ValueTooLarge, effects.put, "k", "é" * (MAX_KV_VALUE_SIZE // 2 + 1)),
        (ValueTooLarge, effects.put, "k" * 257, ""),
        (ConflictingEffect, effects.delete, b"put"),
        (ConflictingEffect, effects.put, "deleted", ""),
        (ValueError, effects.put, "", ""),
        (ValueError, effects.put, "k", "\ud800"),
        (TypeError, effects.put, "k", 7),
        (TypeError, effects.put, "k", None),
        (TypeError, effects.delete, 7),
    ]:
        with pytest.raises(error):
            call(*arguments)


def test_each_call_is_checked_and_a_refused_one_changes_nothing(system):
    result(system.start(single(lambda ctx: check_each_call(ctx.effects))))
    assert dict(system.kv.scan()) == {b"put": b"last", b"workflow": b"not the prefix"}


def test_a_detached_handle_checks_alike_and_is_never_sealed_or_applied(system):
    handles = []

    def detach(ctx):
        handles.append(EffectsHandle.detached())
        check_each_call(handles[0])

    result(system.start(single(detach)))
    handles[0].put("later", "allowed")
    assert list(system.kv.scan()) == []


def test_a_refused_effect_fails_its_step_with_no_retry(system):
    wf = single(lambda ctx: ctx.effects.put("workflow/x", ""), retry=Retry(delay=HOUR))
    assert failure(system.start(wf)).error.type == "ReservedKey"


def test_copies_share_one_accumulator_and_are_sealed_together(system):
    kept = []

    def share(ctx):
        kept.extend([ctx, copy.copy(ctx.effects), copy.deepcopy(ctx.effects)])
        kept[1].put("shallow", "")
        kept[2].put("deep", "")
        with pytest.raises(ConflictingEffect):
            ctx.effects.delete("deep")

    result(system.start(single(share)))
    for handle in (kept[0].effects, *kept[1:]):
        with pytest.raises(EffectsSealed):
            handle.put("late", "")
    assert dict(system.kv.scan()) == {b"deep": b"", b"shallow": b""}


def test_a_handle_refuses_to_go_to_another_process_where_its_writes_would_be_lost(system):
    error = failure(system.start(single(lambda ctx: pickle.dumps(ctx.effects)))).error
    assert "cannot leave its step's process" in error.message
