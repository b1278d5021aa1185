"""What belongs to the host stays as it was."""


def test_signals_logging_the_start_method_and_pykka_are_left_alone(hosts, directory):
    script = """
        import logging, multiprocessing, os, signal, sys, threading
        import pykka

        class Echo(pykka.ThreadingActor):
            def on_receive(self, message):
                return message

        def globals_():
            root, own = logging.root, logging.getLogger("perdure")
            return (
                [signal.getsignal(number) for number in signal.valid_signals()],
                signal.pthread_sigmask(signal.SIG_BLOCK, []),
                signal.set_wakeup_fd(-1),
                (root.level, list(root.handlers), own.level, own.propagate),
                (logging.getLoggerClass(), logging.getLogRecordFactory()),
                multiprocessing.get_start_method(allow_none=True),
                pykka.ActorRegistry.get_all(),
                (sys.excepthook, threading.excepthook, dict(os.environ), os.getcwd()),
            )

        echo = Echo.start()
        before = globals_()
        import perdure
        from tests.runtime.host import flows

        owner, follower = (perdure.ActorSystem(sys.argv[1], flows.ALL) for _ in range(2))
        assert follower.start(flows.double, 1).result() == 2
        assert globals_() == before
        owner.close()
        assert echo.ask("alive") == "alive"
        assert globals_() == before
        pykka.ActorRegistry.stop_all()
        print(follower.start(flows.double, 2).result())
    """
    assert hosts.run(script, directory) == "4\n"


def test_a_host_that_dies_of_sigpipe_survives_its_owners_death(open_host, hosts, directory):
    script = """
        import os, signal, sys
        import perdure

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        client, owner = perdure.connect(sys.argv[1]), int(sys.argv[2])
        os.kill(owner, signal.SIGSTOP)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(owner, signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(client.start("ask", b"x" * 2**22, id="half sent").id)
    """
    assert hosts.run(script, directory, open_host().pid) == "half sent\n"
