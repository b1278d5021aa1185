"""Faults put into the engine on purpose, each as an edit of one function's source."""

import contextlib
import inspect
import textwrap
from typing import Any, NamedTuple

from perdure.actors.broker import Broker
from perdure.actors.commits import Commits
from perdure.actors.engine import Engine
from perdure.actors.fences import FenceActor
from perdure.actors.janitor import Janitor
from perdure.actors.purge.actor import PurgeActor
from perdure.actors.run import decide, offers, reports
from perdure.actors.run.actor import RunActor
from perdure.actors.run.readiness import Readiness
from perdure.actors.runs import Runs
from perdure.actors.supervisor import Supervisor


class Break(NamedTuple):
    rule: str  # that it breaks
    name: str
    function: Any
    old: str
    new: str
    first_seed: int = 0  # where to begin looking, if few seeds show it

    @contextlib.contextmanager
    def applied(self):
        function, sound, edited = self.function, self.function.__code__, {}
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(self.old) == 1, f"the source of {function.__qualname__} has changed"
        code = compile(source.replace(self.old, self.new), sound.co_filename, "exec")
        exec(code, function.__globals__, edited)
        function.__code__ = edited[function.__name__].__code__
        try:
            yield
        finally:
            function.__code__ = sound


BREAKS = [
    Break(
        "G1", "a call is answered before its commit",
        Commits.reply, "self.afterwards(Answering(reply, value))", "Answering(reply, value)()",
    ),
    Break(
        "G1", "a step is dispatched before what it rests on has committed",
        Broker.offer, "self.uncommitted.append(execution)", "self._admission.add(execution)",
    ),
    Break(
        "G1", "a step settles though a crash dropped its output",
        Supervisor._make_good,
        "report.token not in self._engine.broker.live", "isinstance(report, tasks.Ended)",
    ),
    Break(
        "G2", "a retry runs again the steps that it should keep",
        Readiness.move, "phase = node.kept_as", "pass",
    ),
    Break(
        "G2", "a step's outcome is recorded twice",
        decide.on_return,
        "yield events.StepCompleted(now, index, value)",
        "yield from [events.StepCompleted(now, index, value)] * 2",
    ),
    Break(
        "G2", "a step that runs again is not given its memos",
        offers.build_execution, "node.journal and dict(node.journal)", "None",
    ),
    Break(
        "G3", "an update is not checked against what its step read",
        reports._commit_effects, "return CONFLICT", "pass",
    ),
    Break(
        "G3", "effects follow in the commit after their outcome",
        reports._commit_effects,
        "kv.put(space + key, value)",
        "engine.commits.afterwards(lambda k=space + key, v=value: kv.put(k, v))",
    ),
    Break(
        "G3", "a crashed handler's writes stay",
        Supervisor.attempt, "store.roll_back(marks[0])", "pass",
    ),
    Break(
        "G4", "tokens start again at each opening",
        Engine.__init__, "self.store.allocate(Counter.EPOCH) * TOKENS_PER_EPOCH", "1",
    ),
    Break(
        "G4", "the fence lets every token pass",
        FenceActor._screen, "self._registry.objection(key, report.token) is None", "True",
        first_seed=195,
    ),
    Break(
        "G4", "a killed step's late result counts",
        Broker._end,
        "execution.killed_as or isinstance(outcome,", "isinstance(outcome,",
    ),
    Break(
        "G5", "a cancel decides a run that is already decided",
        RunActor._cancel, "life.verdict is None", "life.closed_at is None",
    ),
    Break(
        "G5", "a run completes though a step failed",
        decide._verdict, "state.first_failure is not None", "False",
    ),
    Break(
        "G6", "a stored timer is not watched",
        Runs.update, "self.alarms.expect(new.wake_at)", "pass",
    ),
    Break(
        "G6", "opening a store does not revive its runs",
        Engine._recover, "yield from self.runs.revive_active()", "pass",
    ),
    Break(
        "G6", "a parent is not told that its child has ended",
        Runs.update, "self.tell(new.caller, ChildEnded(new.id))", "pass",
    ),
    Break(
        "G7", "purges go newest first",
        PurgeActor._head, "purge_queue.scan()", "purge_queue.scan(reverse=True)",
    ),
    Break(
        "G7", "a purge takes no gate",
        PurgeActor._enqueue,
        "self._engine.accounts.take_gate(account, job.holder, order.reason)", "pass",
    ),
    Break(
        "G7", "a failed purge keeps its gate",
        PurgeActor._advance,
        "self._engine.accounts.release_gate(", "job.error or self._engine.accounts.release_gate(",
    ),
    Break(
        "G7", "a purge leaves the account's keys",
        Janitor._clear_erased_space, "[store.kv]", "[]",
    ),
    Break(
        "G8", "an actor's crash kills the steps of every run",
        Supervisor.discard, "mailbox.executions.values()", "self._engine.broker.live.values()",
    ),
    Break(
        "G8", "an actor's crash reaches the dispatcher",
        Supervisor._handle_failure, "self._restart(mailbox, error)", "raise error",
    ),
    Break(
        "G8", "a bystander pays for its worker's death",
        decide.on_loss, "lost.reason, lost.counted, alone", "lost.reason, True, alone",
    ),
]  # fmt: skip
