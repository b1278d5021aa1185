"""Faults put into the engine on purpose. Each wraps one function, and knows none of its source."""

import contextlib
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from msgspec.structs import replace

from perdure.actors import engine
from perdure.actors.accounts import Accounts
from perdure.actors.core.replies import answer
from perdure.actors.core.supervisor import Supervisor
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.execution import Reported
from perdure.actors.dispatch.fences import FenceActor
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.handlers import busy
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.actors.maintenance.retention import Retention
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import Refusal
from perdure.actors.purge.actor import PurgeActor
from perdure.actors.purge.job import HOLDER_PREFIX
from perdure.actors.run import effects as run_effects
from perdure.actors.run.actor import RunActor
from perdure.actors.run.machine import decide
from perdure.actors.run.machine.readiness import Readiness
from perdure.actors.run.messages import ChildEnded
from perdure.actors.run.recovery import Recovery
from perdure.actors.run.registry import RunRegistry
from perdure.actors.run.task_builder import TaskBuilder
from perdure.storage import attribute_index, run_index
from perdure.storage.errors import LeaseLost, StorageError
from perdure.storage.schema import events
from perdure.storage.store import Store


class Break(NamedTuple):
    rule: str  # that it breaks
    name: str
    owner: Any  # a class or a module
    attribute: str
    wrapper: Any  # is called with the sound function, and then with that function's arguments
    first_seed: int  # where to begin looking, if few seeds show it

    @contextlib.contextmanager
    def applied(self):
        sound = getattr(self.owner, self.attribute)

        def broken(*arguments, **options):
            return self.wrapper(sound, *arguments, **options)

        with mock.patch.object(self.owner, self.attribute, broken):
            yield


BREAKS = []


def breaks(rule, owner, attribute, first_seed=0, among=BREAKS):
    def add(wrapper):
        name = wrapper.__name__.replace("_", " ")
        among.append(Break(rule, name, owner, attribute, wrapper, first_seed))

    return add


@contextlib.contextmanager
def setting(owner, attribute, value):
    """A cheaper `mock.patch.object`, for the length of one call."""
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)


def nothing(*arguments, **options):
    pass


@breaks("G1", UnitOfWork, "reply")
def a_call_is_answered_before_its_commit(sound, work, reply, value):
    answer(reply, value)


@breaks("G1", TaskTracker, "offer")
def a_step_is_dispatched_before_what_it_rests_on_has_committed(sound, tracker, *given, **_):
    sound(tracker, *given, is_committed=True)


@breaks("G1", TaskTracker, "message_lost")
def a_step_settles_though_a_crash_dropped_its_output(sound, tracker, ref, message):
    is_output = isinstance(message, Reported) and not isinstance(message.report, tasks.Ended)
    return is_output or sound(tracker, ref, message)


@breaks("G2", Readiness, "move")
def a_retry_runs_again_the_steps_that_it_should_keep(sound, graph, index, phase, at):
    for node in graph.nodes:
        node.kept_as = None
    sound(graph, index, phase, at)


@breaks("G2", decide, "on_return")
def an_outcome_is_recorded_twice(sound, *arguments):
    for event in sound(*arguments):
        yield from [event] * (2 if isinstance(event, events.StepCompleted) else 1)


@breaks("G2", TaskBuilder, "build")
def a_step_that_runs_again_is_not_given_its_memos(sound, *arguments, **options):
    execution = sound(*arguments, **options)
    execution.task.journal = None
    return execution


@breaks("G3", run_effects, "commit_effects")
def an_update_is_not_checked_against_what_its_step_read(sound, run, effects):
    return sound(run, replace(effects, reads={}))


@breaks("G3", run_effects, "commit_effects")
def effects_follow_in_the_commit_after_their_outcome(sound, run, effects):
    kv, put = run.services.store.kv, run.services.store.kv.put
    with setting(kv, "put", lambda *pair: run.services.work.after_commit(partial(put, *pair))):
        return sound(run, effects)


@breaks("G3", Store, "roll_back")
def the_writes_of_a_crashed_handler_stay(sound, store, mark):
    pass


@breaks("G4", engine.Engine, "__init__")
def tokens_start_again_at_each_opening(sound, *arguments):
    with setting(engine, "TOKENS_PER_EPOCH", 0):
        sound(*arguments)


@breaks("G4", FenceActor, "_screen")
def the_fence_lets_every_token_pass(sound, fences, reported):
    with setting(fences._registry, "objection", nothing):
        sound(fences, reported)


@breaks("G4", TaskTracker, "_end")
def the_late_result_of_a_killed_step_counts(sound, tracker, execution, ended):
    if isinstance(ended.outcome, tasks.Returned):
        execution.killed_as = None
    return sound(tracker, execution, ended)


@breaks("G5", RunActor, "_cancel")
def a_cancel_decides_a_run_that_is_already_decided(sound, actor, cancel):
    if (lifecycle := actor._run.state.lifecycle).closed_at is None:
        lifecycle.verdict = None
    return sound(actor, cancel)


@breaks("G5", decide, "_verdict")
def a_run_completes_though_a_step_failed(sound, state):
    with setting(state, "first_failure", None):
        return sound(state)


@breaks("G6", RunRegistry, "update")
def a_stored_timer_is_not_watched(sound, runs, old, new):
    with setting(runs.timers, "expect", nothing):
        sound(runs, old, new)


@breaks("G6", Recovery, "revive_active")
def opening_a_store_does_not_revive_its_runs(sound, recovery):
    return ()


@breaks("G6", RunRegistry, "tell")
def a_parent_is_not_told_that_its_child_has_ended(sound, runs, number, message, reply=None):
    if not isinstance(message, ChildEnded):
        sound(runs, number, message, reply)


@breaks("G7", PurgeActor, "_head")
def purges_go_newest_first(sound, purges):
    queue = purges._store.purge_queue
    with setting(queue, "scan", partial(queue.scan, reverse=True)):
        return sound(purges)


@breaks("G7", Accounts, "take_gate")
def a_purge_takes_no_gate(sound, accounts, name, holder, note):
    if not holder.startswith(HOLDER_PREFIX):
        sound(accounts, name, holder, note)


@breaks("G7", PurgeActor, "_advance")
def a_failed_purge_keeps_its_gate(sound, purges, job):
    accounts = purges._services.accounts
    with setting(accounts, "release_gate", nothing if job.error else accounts.release_gate):
        sound(purges, job)


@breaks("G7", GarbageCollector, "_clear_erased_space")
def a_purge_leaves_the_keys_of_its_account(sound, collector, space):
    with setting(collector._store.kv, "stored_keys", lambda prefix: ()):
        return sound(collector, space)


@breaks("G7", attribute_index, "remove")
def a_purge_leaves_the_tags_of_its_runs(sound, store, record):
    if not run_index.is_erased(store, record):
        sound(store, record)


@breaks("G2", busy, "join")
def a_join_is_not_remembered(sound, store, start, space):
    with setting(store.joins, "get", nothing):
        return sound(store, start, space)


@breaks("G1", Retention, "_look")
def every_outcome_expires_with_the_shortest(sound, retention, key):
    retention._expire(key)


@breaks("G8", TaskTracker, "actor_discarded")
def the_crash_of_an_actor_kills_the_steps_of_every_run(sound, tracker, ref):
    sound(tracker, ref)
    tracker.fence_off(tracker.live(), kill=True)


@breaks("G8", Supervisor, "_handle_failure")
def the_crash_of_an_actor_reaches_the_dispatcher(sound, supervisor, mailbox, message, reply, error):
    if not isinstance(error, Refusal):
        raise error
    sound(supervisor, mailbox, message, reply, error)


@breaks("G8", decide, "on_loss")
def a_bystander_pays_for_the_death_of_its_worker(sound, *arguments):
    for event in sound(*arguments):
        yield replace(event, counted=True) if isinstance(event, events.StepLost) else event


@breaks("G8", engine.Engine, "__init__")
def the_steps_of_a_survivor_pay_for_a_takeover(sound, engine, backend, clock, executors, options):
    sound(engine, backend, clock, executors, replace(options, survivors=()))


@breaks("G4", Store, "commit")
def a_lost_lease_is_taken_for_a_failed_commit(sound, store):
    try:
        return sound(store)
    except LeaseLost as error:
        raise StorageError(str(error)) from None


@breaks("G1", Store, "commit")
def a_commit_whose_answer_was_lost_is_taken_to_have_landed(sound, store):
    with contextlib.suppress(LeaseLost):
        sound(store)
