"""Systems that were opened before a fork. Each forks in a script, away from pytest's threads."""

import os
import signal

from tests.runtime.host import flows

PRELUDE = """
        import os, sys, threading
        from perdure import ActorSystem
        from tests.runtime.host import flows

        system = ActorSystem(sys.argv[1], flows.ALL)
"""


def test_children_use_the_system_and_no_way_of_ending_harms_the_parent(hosts, directory):
    script = """
        endings = [system.close, lambda: os._exit(0), lambda: os.kill(os.getpid(), 9), sys.exit]
        run = system.start(flows.ask)
        run.wait()
        before = system.stats()
        for calls_first in (True, False):
            for ending in endings:
                if (child := os.fork()) == 0:
                    if calls_first:
                        print(system.start(flows.whose).result() == os.getppid(), run.status)
                        sys.stdout.flush()
                    ending()
                    sys.exit()
                os.waitpid(child, 0)
        run.send("answer", 42)
        print(run.result(), system.stats().workers == before.workers)
    """
    assert hosts.run(PRELUDE + script, directory) == "True waiting\n" * 4 + "42 True\n"


def test_a_pool_of_forked_processes_starts_runs(hosts, directory):
    script = """
        import multiprocessing

        def start(number):
            return system.start(flows.double, number).result()

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(sum(pool.map(start, range(20))))
    """
    assert hosts.run(PRELUDE + script, directory) == "380\n"


def test_a_child_forked_amid_commits_takes_over_from_its_killed_parent(hosts, directory):
    script = """
        def load():
            while True:
                system.start_many(flows.double, range(20))[-1].result()

        threading.Thread(target=load, daemon=True).start()
        system.start(flows.double, 1).result()
        if os.fork() == 0:
            system.stats()
            os.kill(os.getppid(), 9)
            print(system.start(flows.whose).result() == os.getpid(), flush=True)
            sys.exit()
        threading.Event().wait()
    """
    assert hosts.start(PRELUDE + script, directory).communicate(timeout=60)[0] == "True\n"


def test_a_child_that_makes_no_call_keeps_nobody_from_taking_over(open_host, open_system):
    script = """
        system.start(flows.double, 1).result()
        print("open", flush=True)
        sys.stdin.readline()
        if os.fork():
            print("forked", flush=True)
        sys.stdin.read()
    """
    parent, follower = open_host(PRELUDE + script), open_system(*flows.ALL)
    print(file=parent.stdin, flush=True)  # the fork comes after the follower has connected
    assert parent.stdout.readline() == "forked\n"
    parent.send_signal(signal.SIGKILL)
    parent.wait()
    assert follower.start(flows.whose).result() == os.getpid()
    parent.communicate()  # the child lives until now


def test_a_follower_and_its_child_each_get_their_own_answers(open_system, hosts, directory):
    open_system(*flows.ALL)
    script = """
        child = os.fork()
        numbers = range(100, 130) if child else range(30)
        assert all(system.start(flows.double, n).result() == 2 * n for n in numbers)
        if child:
            print(os.waitpid(child, 0)[1], system.stats().steps_completed)
    """
    assert hosts.run(PRELUDE + script, directory) == "0 60\n"
