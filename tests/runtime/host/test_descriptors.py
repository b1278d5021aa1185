"""The store's descriptors are never standard streams, and never reach a child."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
        import contextlib, os, subprocess, sys, threading
        from perdure import ActorSystem, connect
        from tests.end_to_end.core.tools import echo, result, single

        def files_of(process="self"):
            links = {}
            for name in os.listdir(f"/proc/{process}/fd"):
                with contextlib.suppress(OSError):
                    links[int(name)] = os.readlink(f"/proc/{process}/fd/{name}")
            return links

        def of_the_store(process="self"):
            store = os.path.abspath("state")
            return [link for link in files_of(process).values() if link.startswith(store)]
"""


@pytest.mark.parametrize("closed_when", ["before", "after"])
def test_a_write_to_a_closed_standard_stream_does_not_damage_the_store(
    hosts, open_system, closed_when
):
    script = """
        def close_streams(when):
            if when == sys.argv[1]:
                os.closerange(0, 3)

        def check():
            assert {files_of().get(stream, os.devnull) for stream in range(3)} == {os.devnull}
            for stream in range(3):
                with contextlib.suppress(OSError):
                    os.write(stream, b"a warning from a C library" * 400)

        workflow = single(echo)
        close_streams("before")
        with ActorSystem("state", [workflow]) as system:
            result(system.start(workflow, "kept", id="first"))
            take_gate = lambda: system.gates.take("acme", "operator")
            for reopen in (system.compact, take_gate, lambda: system.backup("backup")):
                close_streams("after")
                reopen()
                check()
            close_streams("after")
            with connect("state") as client:
                client.stats()
                check()
    """
    hosts.run(PRELUDE + script, closed_when)
    assert open_system().run("first").result() == "kept"


def test_no_way_of_starting_a_program_hands_it_a_file_of_the_store(hosts):
    script = """
        with ActorSystem("state") as system:
            for change in (system.compact, lambda: system.gates.take("acme", "operator")):
                change()
                os.system("ls -l /proc/self/fd")
                subprocess.run(["ls", "-l", "/proc/self/fd"], close_fds=False)
                os.waitpid(os.posix_spawnp("ls", ["ls", "-l", "/proc/self/fd"], os.environ), 0)
    """
    listings = hosts.run(PRELUDE + script)
    assert listings.count(" 1 -> pipe") == 6 and "/state" not in listings


@pytest.mark.parametrize("store", ["at rest", "busy"])
def test_a_child_forked_during_a_compaction_has_no_file_of_the_store(hosts, store):
    script = """
        from perdure._os import forks
        from perdure.storage.copy import LiveCopy

        copying, forked, advance = threading.Event(), threading.Event(), LiveCopy.advance

        def advance_after_the_fork(copy):
            copying.set()
            return forked.wait(30 if sys.argv[1] == "busy" else 0) and advance(copy)

        LiveCopy.advance = advance_after_the_fork
        forks.LONGEST_DELAY = 0.01 if sys.argv[1] == "busy" else 30
        with ActorSystem("state") as system:
            (compaction := threading.Thread(target=system.compact)).start()
            copying.wait()
            assert any(link.endswith("draft.mdb") for link in of_the_store())
            if (child := os.fork()) == 0:
                print(of_the_store(), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            forked.set()
            compaction.join()
    """
    assert hosts.run(PRELUDE + script, store) == "[]\n"
