"""What actors/core/actor.py relies on inside pykka, and living beside a host's own pykka actors."""

from collections import deque

import pykka
import pytest

from perdure.actors.core.actor import Actor, ActorRef, ActorSpec, Mailbox
from tests.end_to_end.core.tools import ask, echo, hold, result, settled, single


@pytest.fixture
def outbox():
    return deque()


@pytest.fixture
def actor(outbox):
    return Actor(Mailbox(ActorRef("name", outbox), ActorSpec(Actor)))


def test_pykka_still_has_the_hooks_that_we_implement(actor):
    hooks = {"_create_actor_inbox", "_create_future", "_start_actor_loop"}
    assert pykka.Actor.__abstractmethods__ == hooks
    assert isinstance(actor, pykka.Actor)
    assert actor.actor_inbox is actor._mailbox


def test_a_tell_through_pykka_lands_in_our_outbox(actor, outbox):
    actor.actor_ref.tell("hello")
    assert list(outbox) == [(actor._mailbox.ref, "hello", None)]


def test_the_ref_of_a_stopped_actor_is_dead(actor):
    actor.actor_stopped.set()
    with pytest.raises(pykka.ActorDeadError):
        actor.actor_ref.tell("hello")


def test_a_blocking_ask_is_refused_rather_than_left_to_deadlock(actor):
    with pytest.raises(RuntimeError, match="deadlock"):
        actor.actor_ref.ask("hello", timeout=1)


def test_a_hosts_stop_all_does_not_touch_us_nor_our_close_its_actors(system, signals):
    waiting = system.start(single(ask, "waits"))
    running = system.start(single(lambda ctx: hold(ctx, signals) or echo(ctx)), "ran")
    settled(waiting)
    signals.wait("began")
    own = pykka.ThreadingActor.start()
    registered = pykka.ActorRegistry.get_all()
    pykka.ActorRegistry.stop_all()
    assert (registered, own.is_alive()) == ([own], False)
    waiting.send("answer", "heard")
    signals.set("go")
    assert (result(waiting), result(running), signals.count("began")) == ("heard", "ran", 1)
    own = pykka.ThreadingActor.start()
    system.close()
    assert own.stop() is True
