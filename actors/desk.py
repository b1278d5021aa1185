"""The front desk: it routes each call of a host, and itself handles those that no actor owns."""

from functools import partial
from typing import TYPE_CHECKING

from perdure.actors import calls
from perdure.actors.actor import Wake
from perdure.actors.errors import BadArgument, RunConflict, RunNotClosed, RunNotFound
from perdure.actors.purge.actor import HOOKS
from perdure.actors.purge.job import HOLDER_PREFIX
from perdure.actors.reads import Reads, require_run, step_of
from perdure.actors.run import carry
from perdure.actors.run.log import start_of
from perdure.storage.errors import StorageError
from perdure.storage.records import RunRecord
from perdure.storage.table import u64

if TYPE_CHECKING:
    from perdure.actors.engine import Engine


class Desk:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.store
        self._reads = Reads(engine)

    def receive(self, call: calls.Call[object], reply: calls.Reply) -> None:
        engine = self._engine
        if isinstance(call, calls.Read):
            engine.commits.expect_no_writer()
            if error := engine.supervisor.attempt(self._reads.answer, call, reply):
                calls.answer(reply, error)
        elif isinstance(call, calls.CopyStore) and call.destination is not None:
            engine.chores.add(engine.janitor.copy(call.destination), reply, needs_commits=False)
        elif (refusal := self._refusal(call)) is not None:
            calls.answer(reply, StorageError(*refusal.args))
        elif error := engine.supervisor.attempt(self._route, call, reply):
            engine.commits.reply(reply, error)  # its grounds may not have committed yet

    def _refusal(self, call: calls.Call[object]) -> StorageError | None:
        """Why the disk cannot take a call now. One that frees room has the way cleared for it."""
        commits = self._engine.commits
        if not isinstance(call, calls.FreesRoom):
            return commits.failure if isinstance(call, calls.CopyStore) else commits.refusal
        if commits.is_too_large_for_reserve():
            self._engine.drop_uncommitted()
            self._engine.supervisor.drain()
        commits.claim_reserve()
        return None

    def _route(self, call: calls.Call[object], reply: calls.Reply) -> None:
        engine = self._engine
        match call:
            case calls.Start():
                engine.commits.reply(reply, self._start(call))
            case calls.Send() | calls.Pause() | calls.Resume() | calls.Cancel():
                require_run(self._store, call.run, despite_gate=not isinstance(call, calls.Send))
                engine.runs.tell(call.run.number, call, reply)
            case calls.IssueToken() | calls.AcceptToken() | calls.RevokeToken():
                engine.tell(engine.fences, call, reply)
            case calls.NextJobId() | calls.EnqueuePurge() | calls.StopPurges():
                engine.tell(engine.purges, call, reply)
            case calls.CrashActor():
                self._crash(call, reply)
            case calls.Register(graph, code):
                engine.catalog.register(graph, code)
                if graph.workflow == HOOKS:
                    engine.tell(engine.purges, Wake())
                if code is None:
                    engine.commits.reply(reply, None)
                else:
                    engine.chores.add(engine.runs.refresh_blocked({graph.workflow}), reply)
            case calls.CopyStore():
                engine.chores.add(engine.janitor.copy(call.destination), reply)
            case _:
                engine.commits.reply(reply, self._change(call))

    def _change(self, call: calls.Call[object]) -> object:
        engine = self._engine
        match call:
            case calls.Retry():
                return self._retry(call)
            case calls.Delete():
                self._delete(call.run)
            case calls.Flush():
                engine.commits.flush()
            case calls.TakeGate() if call.holder.startswith(HOLDER_PREFIX):
                raise BadArgument(f"holders named {HOLDER_PREFIX}... are purges; use another name")
            case calls.TakeGate():
                engine.accounts.take_gate(call.account, call.holder, call.note)
            case calls.ReleaseGate():
                return not call.holder.startswith(HOLDER_PREFIX) and engine.accounts.release_gate(
                    call.account, call.holder, call.call_id
                )
            case calls.PutSchedule():
                engine.schedules.put(call.schedule)
            case calls.Unschedule():
                engine.schedules.remove(call.id)
            case _:
                raise BadArgument(f"{type(call).__name__} is not a call that this release knows")
        return None

    def _start(self, start: calls.Start) -> calls.Started:
        """Start all of the runs, or none."""
        runs = self._engine.runs
        graph = start.graph or self._engine.catalog.resolve(start.workflow)
        space = self._engine.accounts.space_to_write(start.account)
        numbers: dict[str, int] = {}
        inputs: dict[str, bytes] = {}
        for run_id, encoded in zip(start.ids, start.inputs, strict=True):
            if (record := runs.find(run_id)) is not None:
                _check_same(record, start.workflow, start.account)
                numbers[run_id] = record.number
                encoded = self._store.fetch(u64(record.number), start_of(self._store, record).input)
            inputs.setdefault(run_id, encoded)
        pairs = enumerate(zip(start.ids, start.inputs, strict=True))
        differing = {i: inputs[run_id] for i, (run_id, sent) in pairs if inputs[run_id] != sent}
        if differing:
            return calls.Started([], differing)
        for run_id, encoded in inputs.items():
            if run_id not in numbers:
                numbers[run_id] = runs.create(
                    run_id,
                    graph,
                    encoded,
                    start.account,
                    space,
                    priority=start.priority,
                    trace=start.trace,
                    serial_key=start.serial_key,
                    delay=start.delay,
                    carried=start.carried,
                ).number
        return calls.Started([numbers[run_id] for run_id in start.ids], {})

    def _retry(self, retry: calls.Retry) -> RunRecord:
        engine, store = self._engine, self._store
        old = _closed(require_run(store, retry.run), "retried")
        if (existing := engine.runs.find(retry.id)) is not None:
            _check_same(existing, old.workflow, old.account)
            is_related = start_of(store, existing).nonce == start_of(store, old).nonce
            if existing.number <= old.number or not is_related:
                raise RunConflict(f"run {retry.id!r} is not a retry of {old.id!r}; use another id")
            return existing
        state = engine.runs.state_of(old)
        start, fetch = state.life.start, partial(store.fetch, u64(old.number))
        rewind = None if retry.from_step is None else step_of(state, retry.from_step)
        return engine.runs.create(
            retry.id,
            engine.catalog.resolve(old.workflow),
            fetch(start.input),
            old.account,
            old.space,
            priority=start.priority,
            trace=start.trace,
            serial_key=old.serial_key,
            carried=carry.for_retry(state, rewind, next(engine.tokens), fetch),
            nonce=start.nonce,
            scheduled_at=start.scheduled_at,
        )

    def _delete(self, run: calls.RunRef) -> None:
        try:
            record = require_run(self._store, run, despite_gate=True)
        except RunNotFound:
            return
        self._engine.runs.remove(record if record.quarantined else _closed(record, "deleted"))

    def _crash(self, call: calls.CrashActor, reply: calls.Reply) -> None:
        engine, (kind, _, run_id) = self._engine, call.name.partition("/")
        if call.name in ("fences", "purges"):
            engine.tell(engine.fences if kind == "fences" else engine.purges, call, reply)
        elif kind != "run" or not run_id:
            raise BadArgument(f"no actor is named {call.name!r}; use fences, purges or run/<id>")
        elif (record := engine.runs.find(run_id)) is None:
            raise RunNotFound.of(run_id)
        else:
            engine.runs.tell(record.number, call, reply)


def _closed(record: RunRecord, verb: str) -> RunRecord:
    if record.closed_at is None:
        raise RunNotClosed(
            f"run {record.id!r} is not closed, so it cannot be {verb}; "
            "let it end, or cancel it, first"
        )
    return record


def _check_same(record: RunRecord, workflow: str, account: str | None) -> None:
    if record.account != account:
        raise RunConflict(f"the id {record.id!r} is taken by another account's run; use another")
    if record.workflow != workflow:
        raise RunConflict(
            f"the id {record.id!r} is taken by a run of {record.workflow!r}; use another"
        )
