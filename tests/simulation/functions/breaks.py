"""Faults put into workflow functions on purpose, as `tests.simulation.breaks` does for graphs."""

from collections import deque
from functools import partial

from msgspec.structs import replace

from perdure import Continue
from perdure._step import journal, runner
from perdure._step.branches import Branches
from perdure._step.calls import DurableCalls
from perdure._step.instances import Instance
from perdure._step.matching import Matcher
from perdure.actors.dispatch.watchdog import Watchdog
from perdure.actors.run import durable_calls
from perdure.actors.run.machine import waits
from perdure.actors.run.machine.readiness import Readiness
from tests.simulation import breaks as engine_breaks

BREAKS = []
breaks = partial(engine_breaks.breaks, among=BREAKS)


@breaks("replay", Branches, "_give_answer")
def answers_are_given_out_of_their_recorded_order(sound, branches):
    waiting = [answer for answer in branches._answers if answer[0] in branches._turns]
    others = [answer for answer in branches._answers if answer not in waiting]
    branches._answers = deque(waiting[::-1] + others)
    return sound(branches)


@breaks("result", runner, "returned_of")
def a_function_ends_with_its_first_round(sound, result):
    return sound(result.state if isinstance(result, Continue) else result)


@breaks("G2", Matcher, "next_in_order")
def a_plain_function_does_not_find_its_recorded_activities(sound, matcher, wanted):
    key = sound(matcher, wanted)
    if wanted.kind == "activity" and isinstance(key, str) and matcher._entries[key].value:
        matcher._claimed.add(key)
        return None
    return key


@breaks("key", journal, "fingerprint")
def a_key_changes_with_each_execution(sound, task, key):
    return sound(task, key, task.token)


@breaks("key", journal, "fingerprint")
def the_calls_of_one_activity_share_a_key(sound, task, key):
    return sound(task, key.rpartition("/")[2])


@breaks("undo", durable_calls, "_register_undo")
def only_the_first_call_is_undone(sound, run, *arguments):
    if not run.state.undos:
        sound(run, *arguments)


@breaks("clean-up", Readiness, "begin_cleanup")
def calls_are_undone_oldest_first(sound, graph, calls, **options):
    sound(graph, calls=calls[::-1], **options)


@breaks("input", waits, "on_cancel")
def a_cancelled_wait_goes_on_taking_input(sound, state, index, key, now):
    return () if "/wait" in key else sound(state, index, key, now)


@breaks("limit", Watchdog, "begin_call")
def an_activity_needs_no_place_in_its_queue(sound, watchdog, execution, begin):
    return sound(watchdog, execution, replace(begin, queue=None))


@breaks("upgrade", Instance, "_check_replayed_all")
def a_replay_that_raises_too_soon_fails_its_run(sound, instance, error):
    pass


@breaks("upgrade", DurableCalls, "patched")
def a_patch_is_on_for_a_run_that_had_passed_it(sound, calls, name):
    yield from sound(calls, name)
    return True


@breaks("upgrade", Matcher, "next_in_order")
def a_recorded_call_is_not_found_by_its_alias(sound, matcher, wanted):
    return sound(matcher, wanted._replace(names=wanted.names[:1]))
