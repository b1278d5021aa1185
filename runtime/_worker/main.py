"""A worker process. Its main thread runs plain steps, and hands async ones to an event loop."""

import contextlib
import logging
import mmap
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.msgpack import Decoder

from perdure._base.replies import BlockingReply
from perdure._host.lock import work_for
from perdure._os import forks
from perdure._step.runner import Execution, Program
from perdure._step.session import Session
from perdure._worker import logs, wire
from perdure._worker.code_loader import Library
from perdure._worker.host_channel import Line, follow_the_host
from perdure.actors.protocol import tasks

if TYPE_CHECKING:
    from perdure._step.loop import StepLoop


class Worker:
    def __init__(self, pipes: wire.Pipes) -> None:
        self._pipes = pipes
        self._name = f"pid {os.getpid()}"
        self._listener = threading.Thread(
            target=_vital, args=[self._listen], name="perdure-notices", daemon=True
        )
        self._line = Line(pipes.reports, self._listener)
        self._library = Library(self._fetch)
        self._sessions: dict[int, Session] = {}
        self._ticket = b""
        self._levels: dict[str, int] = {}

    def serve(self) -> None:
        self._listener.start()
        logging.root.addHandler(logs.Forwarder(self._log))
        os.dup2(self._pipes.stderr, 2)
        forks.close(self._pipes.stderr)
        self._line.send(wire.Ready())
        orders: wire.Frames[wire.Order] = wire.Frames(Decoder(wire.Order))
        while data := os.read(self._pipes.orders, wire.READ_SIZE):
            for order in orders.feed(data):
                if isinstance(order, tasks.Task):
                    self._run(order)
                elif isinstance(order, wire.Load):
                    self._library.receive(order.workflow, order.shipment)
                else:
                    logs.apply_levels(self._levels, order.levels)
                    self._levels = order.levels
            self._line.flush()
        self._line.expect_no_answers()
        self._export_spans()

    def _export_spans(self) -> None:
        """The SDK would do it at exit, but the host waits for long only if it is told why."""
        if (trace := sys.modules.get("opentelemetry.trace")) is None:
            return
        if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
            self._line.send(wire.Exporting(True))
            flush()
            self._line.send(wire.Exporting(False))

    def _run(self, task: tasks.Task) -> None:
        execution = Execution(task, self._name, self._line.send)
        self._sessions[task.token] = execution.session  # first, as a notice can follow the claim
        if not self._claim(task.token):
            del self._sessions[task.token]
            return
        if not self._library.is_loaded(task.workflow):
            self._line.flush()  # an import may be slow, or crash
        if task.shares_loop:
            self._start_async(execution, self._line.send)
        elif task.is_async:  # it has the process to itself, but its globals may belong to the loop
            reply = BlockingReply()
            self._start_async(execution, reply.set_result)
            self._line.hold(reply.wait())
        else:
            self._end(self._line.hold, execution.run(self._library.load))

    def _claim(self, token: int) -> bool:
        """A ticket for a later task means that this one was recalled."""
        if not self._ticket:
            try:
                self._ticket = os.read(self._pipes.tickets, wire.TICKET_SIZE)
            except BlockingIOError:
                return False
        if int.from_bytes(self._ticket) != token:
            return False
        self._ticket = b""
        return True

    def _start_async(self, execution: Execution, hand_in: Callable[[tasks.Ended], None]) -> None:
        """Its code is loaded here, as an import may be slow, or need the main thread or no loop."""
        task, loaded = execution.session.task, BlockingReply()
        self._blame[wire.LOADING] = task.token
        try:
            loaded.set_result(self._library.load(task.workflow))
        except BaseException as error:
            loaded.set_exception(error)
        self._blame[wire.LOADING] = 0

        def load(workflow: str) -> Program:
            return loaded.wait()  # type: ignore[no-any-return]

        self._loop.start(execution, load, partial(self._end, hand_in))

    def _end(self, hand_in: Callable[[tasks.Ended], None], ended: tasks.Ended) -> None:
        if self._line.in_fork:
            _exit_as_a_script_would(ended.outcome)
        del self._sessions[ended.token]
        hand_in(ended)

    @cached_property
    def _blame(self) -> "memoryview[int]":
        return memoryview(mmap.mmap(self._pipes.blame, wire.BLAME_SIZE)).cast("Q")

    @cached_property
    def _loop(self) -> "StepLoop":
        from perdure._step.loop import StepLoop  # asyncio is slow to import

        return StepLoop(self._blame[wire.ON_THE_LOOP :])

    def _listen(self) -> None:
        notices: wire.Frames[wire.Interjection] = wire.Frames(Decoder(wire.Interjection))
        while data := os.read(self._pipes.notices, wire.READ_SIZE):
            for notice in notices.feed(data):
                if isinstance(notice, wire.Served):
                    self._line.deliver(notice)
                elif isinstance(notice, wire.EarlyOutput):
                    with contextlib.suppress(OSError):
                        os.write(2, notice.data)
                elif (session := self._sessions.get(notice.token)) is None:
                    pass
                elif isinstance(notice, wire.Stop):
                    session.cancelled = True
                    if "_loop" in vars(self):
                        self._loop.cancel(notice.token)
                else:
                    session.notify(notice)
        follow_the_host()

    def _log(self, fields: dict[str, Any]) -> None:
        if self._line.in_fork:
            print(fields["msg"], file=sys.stderr)
        else:
            self._line.ask(lambda request: wire.Log(request, fields))

    def _fetch(self, name: str) -> bytes | None:
        return self._line.ask(lambda request: wire.Fetch(request, name))


def _vital(job: Callable[[], None]) -> None:
    """A worker must not go on without `job`, even if a step's threads would keep it alive."""
    try:
        job()
    except BaseException:
        try:
            traceback.print_exc()
        finally:
            os._exit(1)


def _exit_as_a_script_would(outcome: tasks.Outcome) -> NoReturn:
    """End a step's forked child, which has come back out of the step."""
    if not isinstance(outcome, tasks.Raised):
        os._exit(0)
    error = outcome.error
    if error.type == "SystemExit" and (error.message or "0").isdecimal():
        os._exit(int(error.message or "0") % 256)
    os.write(2, (error.traceback or "").encode())
    os._exit(1)


def main(descriptors: str) -> None:
    pipes = wire.Pipes(*(forks.keep_from_forks(int(each)) for each in descriptors.split(",")))
    work_for(pipes.lock)
    # Both are inherited from the host. With SIGCHLD ignored, every command of a step exits with 0.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    del sys.argv[1:]
    with contextlib.suppress(AttributeError):  # the host may have no standard output
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _vital(Worker(pipes).serve)
