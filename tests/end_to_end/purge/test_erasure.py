"""What a purge removes stays gone, and no other account loses anything."""

import contextlib
import os
import threading
import time

import pytest

from perdure import AccountLocked, Continue, Retry, RunNotFound
from tests.end_to_end.core.tools import (
    HOUR,
    Quick,
    ask,
    echo,
    fail,
    hold,
    let_others_run,
    result,
    settled,
    single,
)
from tests.end_to_end.purge.tools import KEEP, contents, done, populate
from tests.support import DEADLINE, eventually, is_alive


def test_runs_in_every_status_go_with_their_keys_and_schedules(open_system, signals):
    with open_system() as system:
        populate(system, "acme")
        steps = [fail, ask, ask, ask, lambda ctx: Continue(delay=HOUR)]
        runs = [system.start(single(s, str(n)), account="acme") for n, s in enumerate(steps)]
        runs[1].pause()
        runs[2].cancel()
        runs.append(system.start(single(echo, "blocked", executor="none"), account="acme"))
        runs.append(system.start(KEEP, "", account="acme", delay=HOUR))
        runs.append(system.start(single(lambda ctx: hold(ctx, signals)), account="acme"))
        system.schedule("nightly", KEEP, "0 0 * * *", account="acme")
        eventually(lambda: signals.count("began") and all(system.stats().runs.values()))
        assert done(system.purge("acme")).runs_erased == 9
        for run in runs:
            for call in (run.info, run.history, run.result, run.resume, run.cancel):
                with pytest.raises(RunNotFound):
                    call()
        eventually(lambda: (system.stats().actors, system.stats().steps_ready) == (0, 0))
    system = open_system()
    assert (contents(system, "acme"), list(system.runs()), system.schedules()) == ((0, 0), [], [])
    assert not any(system.stats().runs.values())


def test_no_other_account_loses_a_byte(system):
    others = ["acm", "acme2", "Acme", "acme/", None]

    def everything(account):
        runs = [run for run in system.runs() if run.info().account == account]
        stories = [(run.info(), run.checkpoint(), len(run.history())) for run in runs]
        return stories, list(system.kv.scan(account=account))

    waiting = []
    for account in [*others[:2], "acme", *others[2:]]:
        populate(system, account, 3)
        waiting.append(system.start(single(ask), "x" * 5_000, account=account))
        settled(waiting[-1])
    system.schedule("theirs", KEEP, "0 0 1 1 *", account="acme2")
    before = [everything(account) for account in others], system.schedules()
    done(system.purge("acme", compact=True))
    assert ([everything(account) for account in others], system.schedules()) == before
    waiting[0].send("answer", "still here")
    assert result(waiting[0]) == "still here"


def test_running_steps_have_ended_before_the_runner_is_called(open_system, signals):
    def hang(ctx):
        signals.set(ctx.account, os.getpid())
        time.sleep(HOUR)

    def runner(order):
        signals.set("alive", is_alive(int(signals.values("acme")[0])))

    system = open_system(purge_runner=runner)
    for account in ("acme", "other"):
        system.start(single(hang, executor="processes"), account=account)
        signals.wait(account)
    done(system.purge("acme"))
    assert (signals.values("alive"), signals.count("acme")) == (["False"], 1)
    assert is_alive(int(*signals.values("other")))


def test_a_thread_that_cannot_be_killed_reads_and_writes_nothing_afterwards(system, signals):
    wake, seen = threading.Event(), []

    def stubborn(ctx):
        signals.set("began")
        wake.wait(DEADLINE)
        ctx.progress(note="back")
        ctx.emit("back")
        for attempt in (
            lambda: ctx.effects.put("back", "back"),
            lambda: ctx.spawn(KEEP, "back"),
            lambda: seen.append(ctx.once("memo", lambda: "back")),
            lambda: seen.append(ctx.kv.get("acme-0")),
            lambda: seen.append(ctx.wait("answer")),
        ):
            with contextlib.suppress(BaseException):
                attempt()
        signals.set("returning")
        return "back"

    system.register(KEEP)
    system.start(single(stubborn, "old"), id="r", account="acme")
    signals.wait("began")
    done(system.purge("acme"))
    populate(system, "acme")
    reborn = system.start(single(lambda ctx: ctx.wait("other")), id="r", account="acme")
    reborn.send("answer", "for the new run")
    before = settled(reborn), len(reborn.history())
    wake.set()
    signals.wait("returning")
    let_others_run(system)
    assert (seen, contents(system, "acme")) == ([], (2, 1))
    assert (reborn.info(), len(reborn.history())) == before


def test_a_purged_runs_timers_never_fire(system, signals):
    wf = Quick(timeout=0.4)
    wf.step(lambda ctx: signals.set("ran") or fail(ctx), name="flaky", retry=Retry(delay=0.3))
    system.start(wf, account="acme")
    signals.wait("ran")
    done(system.purge("acme"))
    ran = signals.count("ran")
    time.sleep(0.5)
    assert (signals.count("ran"), system.stats().actor_restarts) == (ran, 0)


def test_clean_up_steps_of_a_purged_run_do_not_run(system, signals):
    wf = Quick(on_finish=lambda ctx: signals.set("cleaned"))
    wf.step(ask, undo=lambda ctx: signals.set("cleaned"))
    settled(system.start(wf, account="acme"))
    done(system.purge("acme"))
    let_others_run(system)
    assert (signals.count("cleaned"), system.stats().steps_running) == (0, 0)


def test_ids_and_serial_keys_are_free_again_at_once(system):
    wf = single(ask)
    old = system.start(wf, "old", id="r", account="acme", serial_key="k")
    old.send("unread", id="message")
    done(system.purge("acme"))
    new = system.start(wf, "new", id="r", account="acme", serial_key="k")
    new.send("answer", "heard", id="message")
    assert result(new) == "heard"
    with pytest.raises(RunNotFound):
        old.info()


def test_the_data_is_never_half_there_and_its_ids_are_safe_to_take_meanwhile(system):
    populate(system, "acme", 1_500)
    job, counts = system.purge("acme"), set()
    while not job.info().runs_erased:
        counts.add(system.stats().runs["completed"])
    taker = system.start(single(ask), id="acme-1499", account="other")
    while not job.info().ended_at:
        counts.add(system.stats().runs["completed"])
        with contextlib.suppress(AccountLocked):
            assert contents(system, "acme") == (0, 0)
    assert counts <= {0, 1_500}
    assert list(system.runs()) == [system.run("acme-1499")] == [taker]
