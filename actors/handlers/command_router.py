"""Takes each command to the actor or the part that carries it out."""

from functools import partial

from msgspec import Struct

from perdure.actors.accounts import Accounts
from perdure.actors.core.actor import WAKE, ActorRef
from perdure.actors.core.jobs import BackgroundJobs
from perdure.actors.core.replies import Then
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.parked import ParkedFunctions
from perdure.actors.handlers import refusals
from perdure.actors.handlers.lookups import require_closed, require_run
from perdure.actors.handlers.starts import Starter
from perdure.actors.maintenance.copying import Copier
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import Call, Reply, RunRef
from perdure.actors.protocol.code import HOOKS
from perdure.actors.protocol.errors import BadArgument, RunNotFound
from perdure.actors.purge.job import HOLDER_PREFIX
from perdure.actors.run.backlog import Backlog
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.recovery import Recovery
from perdure.actors.run.registry import RunRegistry
from perdure.actors.schedules.scheduler import Scheduler
from perdure.storage.store import Store


class _CancelReply(Struct, eq=False):
    """Keeps a caller waiting until its cancel has reached every run under the cancelled one."""

    runs: RunRegistry
    jobs: BackgroundJobs
    number: int
    reply: Reply

    def set_result(self, result: object, /) -> None:
        if self.runs.deferred.has_any_under(self.number):
            then = Then(partial(self.reply.set_result, result), self.reply.set_exception)
            self.jobs.add(self.runs.deferred.until_none_under(self.number), then)
        else:
            self.reply.set_result(result)

    def set_exception(self, error: BaseException, /) -> None:
        self.reply.set_exception(error)


class CommandRouter(Struct, frozen=True):
    """Its fields are the receivers of commands. An actor sends its own reply."""

    store: Store
    work: UnitOfWork
    jobs: BackgroundJobs
    catalog: Catalog
    accounts: Accounts
    runs: RunRegistry
    recovery: Recovery
    starter: Starter
    scheduler: Scheduler
    collector: GarbageCollector
    copier: Copier
    parked: ParkedFunctions
    backlog: Backlog
    fences: ActorRef
    purges: ActorRef

    def receive(self, command: Call[object], reply: Reply) -> None:
        if (error := self.work.attempt(self._route, command, reply)) is not None:
            self.work.reply(reply, error)  # its grounds may not have committed yet

    def _route(self, command: Call[object], reply: Reply) -> None:
        match command:
            case commands.Start():
                self.work.reply(reply, self.starter.start(command))
            case commands.Send() | commands.CompleteStep():
                self.runs.tell(require_run(self.store, command.run).number, command, reply)
            case commands.Cancel():
                number = require_run(self.store, command.run, despite_gate=True).number
                self.runs.tell(number, command, _CancelReply(self.runs, self.jobs, number, reply))
            case commands.Pause() | commands.Resume() | commands.RetryNow():
                require_run(self.store, command.run, despite_gate=True)
                self.runs.tell(command.run.number, command, reply)
            case commands.IssueToken() | commands.AcceptToken() | commands.RevokeToken():
                self.fences.tell(command, reply)
            case commands.NextJobId() | commands.EnqueuePurge() | commands.StopPurges():
                self.purges.tell(command, reply)
            case commands.CrashActor():
                self._crash(command, reply)
            case commands.Register():
                self._register(command, reply)
            case commands.CollectGarbage():
                self.jobs.add(self.collector.sweep(), reply)
            case commands.CopyStore(None):
                self.jobs.add(self.copier.compact(), reply)
            case commands.CopyStore(str(destination)):
                self.jobs.add(self.copier.back_up(destination), reply, needs_commits=False)
            case _:
                self.work.reply(reply, self._change(command))

    def _change(self, command: Call[object]) -> object:
        """Carry out a command that is over at once, and give its answer."""
        match command:
            case commands.Retry():
                return self.starter.retry(command)
            case commands.Delete():
                self._delete(command.run)
            case commands.Flush():
                self.work.flush()
            case commands.TakeGate() if command.holder.startswith(HOLDER_PREFIX):
                raise BadArgument(f"holders named {HOLDER_PREFIX}... are purges; use another name")
            case commands.TakeGate():
                self.accounts.take_gate(command.account, command.holder, command.note)
            case commands.ReleaseGate() if command.holder.startswith(HOLDER_PREFIX):
                return False
            case commands.ReleaseGate():
                return self.accounts.release_gate(command.account, command.holder, command.call_id)
            case commands.NoteRefusals():
                refusals.note(self.store, self.accounts, command.refusals)
            case commands.PutSchedule():
                self.scheduler.put(command.schedule)
            case commands.Unschedule():
                self.scheduler.remove(command.id)
            case commands.PauseSchedule():
                self.scheduler.pause(command.id)
            case commands.ResumeSchedule():
                self.scheduler.resume(command.id)
            case commands.TriggerSchedule():
                return self.scheduler.trigger(command.id, command.call_id)
            case _:
                raise BadArgument(f"{type(command).__name__} is not a call that this release knows")
        return None

    def _register(self, command: commands.Register, reply: Reply) -> None:
        self.catalog.register(command.graph, command.code)
        if command.graph.workflow == HOOKS:
            self.purges.tell(WAKE)
        if command.code is None:
            self.work.reply(reply, None)
        else:
            self.parked.drop_where(lambda parked: parked.workflow == command.graph.workflow)
            self.backlog.follow_code(command.graph.workflow)
            self.jobs.add(self.recovery.refresh_blocked({command.graph.workflow}), reply)

    def _delete(self, run: RunRef) -> None:
        try:
            record = require_run(self.store, run, despite_gate=True)
        except RunNotFound:
            return
        self.runs.remove(record if record.quarantined else require_closed(record, "deleted"))
        self.collector.wake()

    def _crash(self, command: commands.CrashActor, reply: Reply) -> None:
        kind, _, run_id = command.name.partition("/")
        if command.name in ("fences", "purges"):
            (self.fences if kind == "fences" else self.purges).tell(command, reply)
        elif kind != "run" or not run_id:
            raise BadArgument(f"no actor is named {command.name!r}; use fences, purges or run/<id>")
        elif (record := self.runs.find(run_id)) is None:
            raise RunNotFound.of(run_id)
        else:
            self.runs.tell(record.number, command, reply)
