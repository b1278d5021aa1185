"""However a step goes wrong, it ends as an error or a loss, and takes nothing with it."""

import os
import signal
import stat
import sys
import threading
import time

import psutil
import pytest

from tests.runtime.worker.support import (
    ONCE,
    TWICE,
    cost,
    error_of,
    hang_in_c,
    only,
    own_pid,
    result,
    segfault,
    wait_until_dead,
)
from tests.support import DEADLINE, eventually

MEGABYTE = 2**20


class WillNotLoad(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


class WillNotPrint(Exception):
    def __str__(self):
        raise RuntimeError


def raise_what_will_not_unpickle(ctx):
    raise WillNotLoad(402, "declined")


def raise_what_will_not_print(ctx):
    raise WillNotPrint


def raise_broken_text(ctx):
    raise ValueError("bad name \udcff")


def raise_an_interrupt(ctx):
    raise KeyboardInterrupt("stop")


def recurse(ctx):
    recurse(ctx)


def return_a_lock(ctx):
    return threading.Lock()


def return_a_local_class(ctx):
    class Receipt:
        pass

    return Receipt()


def return_too_much(ctx):
    return bytes(64 * MEGABYTE + 1)


def call_exit(ctx):
    sys.exit(3)


def exit_at_once(ctx):
    os._exit(3)


def crash(ctx):
    segfault()


def get_killed(ctx):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_own_group(ctx):
    os.killpg(0, signal.SIGTERM)


def close_every_descriptor(ctx):
    os.closerange(3, 1024)
    time.sleep(600)


def write_to_stale_descriptors(ctx):
    for descriptor in range(3, 1024):
        try:
            if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.write(descriptor, bytes(64))
        except OSError:
            pass
    time.sleep(600)


@pytest.mark.parametrize(
    ("step", "kind", "words", "spent"),
    [
        (raise_what_will_not_unpickle, "WillNotLoad", "402: declined", (2, 0)),
        (raise_what_will_not_print, "WillNotPrint", "", (2, 0)),
        (raise_broken_text, "ValueError", "bad name", (2, 0)),
        (raise_an_interrupt, "KeyboardInterrupt", "stop", (2, 0)),
        (recurse, "RecursionError", "depth", (2, 0)),
        (call_exit, "SystemExit", "3", (2, 0)),
        (return_a_lock, "UnstorableValue", "cannot be pickled", (1, 0)),
        (return_a_local_class, "UnstorableValue", "module", (1, 0)),
        (return_too_much, "ValueTooLarge", str(64 * MEGABYTE), (1, 0)),
        (exit_at_once, "StepLost", "exited with status 3", (1, 1)),
        (crash, "StepLost", "SIGSEGV", (1, 1)),
        (get_killed, "StepLost", "SIGKILL", (1, 1)),
        (kill_own_group, "StepLost", "SIGTERM", (1, 1)),
        (close_every_descriptor, "StepLost", "its worker", (1, 1)),
        (write_to_stale_descriptors, "StepLost", "its worker", (1, 1)),
    ],
)
def test_a_step_that_goes_wrong_fails_alone(open_system, neighbour, step, kind, words, spent):
    system = open_system(workers=2)
    finish_neighbour = neighbour(system)
    run = system.start(only(step, retry=TWICE))
    error = error_of(run)
    assert error.type == kind
    assert words in error.message
    assert cost(run) == spent
    assert result(system, own_pid), "the neighbour holds the other worker, so this one is back"
    finish_neighbour()


def test_an_error_keeps_its_traceback_and_its_worker(open_system):
    system = open_system(workers=1)
    before = result(system, own_pid)
    error = error_of(system.start(only(call_exit, retry=ONCE)))
    assert "in call_exit" in error.traceback
    assert result(system, own_pid) == before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSEGV])
def test_a_worker_that_dies_halfway_through_its_result_is_one_loss(system, signals, how):
    def answer(ctx):
        write = os.write

        def write_half(descriptor, data):
            if len(data) > 20 * MEGABYTE:
                signals.set("written", write(descriptor, data[: len(data) // 2]))
                segfault() if how == signal.SIGSEGV else os.kill(os.getpid(), how)
            return write(descriptor, data)

        if not signals.count("written"):
            os.write = write_half
        ctx.effects.put("deaths before", str(signals.count("written")))
        return b"x" * 20 * MEGABYTE

    run = system.start(only(answer))
    assert run.result(timeout=DEADLINE) == b"x" * 20 * MEGABYTE
    assert int(signals.values("written")[0]) >= 10 * MEGABYTE
    assert cost(run) == (1, 1)
    assert system.kv.get("deaths before") == b"1"


def test_large_values_cross_in_both_directions_at_once(open_system):
    def reverse(ctx):
        return ctx.input[::-1]

    inputs = [os.urandom(3 * MEGABYTE) for _ in range(4)]
    runs = open_system(workers=2).start_many(only(reverse), inputs)
    assert all(r.result(timeout=DEADLINE) == i[::-1] for r, i in zip(runs, inputs, strict=True))


@pytest.mark.parametrize("hang", [lambda: time.sleep(600), hang_in_c], ids=["in sleep", "in C"])
def test_a_hang_past_the_timeout_is_killed_and_spends_an_attempt(open_system, neighbour, hang):
    def stuck(ctx):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hang()

    system = open_system(workers=2)
    finish_neighbour = neighbour(system)
    run = system.start(only(stuck, timeout=0.1, retry=TWICE))
    assert error_of(run).type == "StepTimeout"
    assert cost(run) == (2, 0)
    wait_until_dead(run.info().steps["stuck"].worker.removeprefix("pid "))
    assert result(system, own_pid)
    finish_neighbour()


def test_a_timeout_counts_neither_the_queue_nor_the_workers_start(open_system):
    def slow(ctx):
        time.sleep(0.7)

    system = open_system(workers=1, worker_init=lambda: time.sleep(0.7))
    system.start(only(slow))
    assert result(system, own_pid, timeout=0.6, retry=ONCE)


def test_progress_renews_a_lease(system):
    def report(ctx):
        for done in range(60):
            ctx.progress(done)
            time.sleep(0.02)
        return "kept"

    assert result(system, report, lease=0.8, retry=ONCE) == "kept"


def test_a_silent_step_loses_its_lease_and_no_attempt(system):
    def silent(ctx):
        time.sleep(600)

    run = system.start(only(silent, lease=0.1, retry=TWICE))
    assert "lease" in error_of(run).message
    assert cost(run) == (1, 1)


def test_a_plain_cancel_lets_the_step_notice_and_keeps_its_worker(open_system, signals):
    def attentive(ctx):
        signals.set("began", os.getpid())
        eventually(lambda: ctx.cancelled)
        ctx.effects.put("late", "write")
        signals.set("noticed")

    system = open_system(workers=1)
    run = system.start(only(attentive))
    [pid] = signals.wait("began")
    run.cancel()
    assert result(system, own_pid) == int(pid)
    assert signals.count("noticed") == 1
    assert system.kv.get("late") is None


def test_a_worker_that_dies_while_idle_costs_no_step_anything(open_system):
    system = open_system(workers=1)
    for _ in range(3):
        pid = result(system, own_pid, retry=ONCE)
        os.kill(pid, signal.SIGKILL)


def test_a_worker_whose_own_thread_fails_is_replaced(open_system, signals):
    def leave_a_trap(ctx):
        threading.Thread(target=time.sleep, args=[600]).start()  # which would keep it from exiting
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
        return os.getpid()

    system = open_system(workers=1)
    pid = result(system, leave_a_trap)
    os.kill(pid, signal.SIGUSR1)
    wait_until_dead(pid)
    assert result(system, own_pid, retry=ONCE) != pid


def test_dead_workers_leave_no_descriptor_or_zombie_behind(open_system):
    system, host = open_system(workers=1), psutil.Process()
    result(system, own_pid)
    descriptors, children = host.num_fds(), len(host.children())
    error_of(system.start(only(get_killed, retry=TWICE)))
    result(system, own_pid)
    assert host.num_fds() <= descriptors
    assert len(host.children()) <= children
