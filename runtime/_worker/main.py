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
from perdure._os import forks
from perdure._os.framing import READ_SIZE, FrameParser
from perdure._os.lock_marks import mark_process
from perdure._os.own_group import kill_own_group
from perdure._step.instances import Parking
from perdure._step.program import Program
from perdure._step.runner import Execution
from perdure._step.session import Session
from perdure._worker import logs, wire
from perdure._worker.code_loader import CodeLoader
from perdure._worker.host_channel import HostChannel
from perdure.actors.protocol import tasks

if TYPE_CHECKING:
    from perdure._step.loop import StepLoop


class Worker:
    """Reads orders from its pool, and runs each task for which it can claim a ticket."""

    def __init__(self, pipes: wire.Pipes) -> None:
        self._pipes = pipes
        self._name = f"pid {os.getpid()}"
        self._listener = threading.Thread(
            target=_exit_on_error, args=[self._listen], name="perdure-notices", daemon=True
        )
        self._channel = HostChannel(pipes.reports, self._listener)
        self._code_loader = CodeLoader(self._fetch)
        self._sessions: dict[int, Session] = {}
        self._parking = Parking()
        self._ticket = b""
        self._levels: dict[str, int] = {}
        self._expects_short = False
        self._activity = memoryview(mmap.mmap(pipes.activity, wire.ACTIVITY_SIZE)).cast("Q")

    def serve(self) -> None:
        self._listener.start()
        logging.root.addHandler(logs.Forwarder(self._log))
        os.dup2(self._pipes.stderr, 2)
        forks.close(self._pipes.stderr)
        self._channel.send(wire.Ready())
        parser, decode = FrameParser(), Decoder(wire.Order).decode
        while data := os.read(self._pipes.orders, READ_SIZE):
            parser.unparsed += data
            orders: list[wire.Order] = [decode(body) for _, body in parser.take()]
            is_batch = len(orders) > 1 and isinstance(orders[-2], tasks.Task)
            for order in orders:
                if isinstance(order, tasks.Task):
                    self._run(order, is_batch=is_batch)
                elif isinstance(order, wire.ExpectShort):
                    self._expects_short = order.is_short
                elif isinstance(order, wire.Load):
                    self._code_loader.receive(order.workflow, order.shipment)
                else:
                    logs.apply_levels(self._levels, order.levels)
                    self._levels = order.levels
            self._channel.flush()
        self._channel.expect_no_answers()
        self._export_spans()

    def _export_spans(self) -> None:
        """The SDK would do it at exit, but the host waits for long only if it is told why."""
        if (trace := sys.modules.get("opentelemetry.trace")) is None:
            return
        if flush := getattr(trace.get_tracer_provider(), "force_flush", None):
            self._channel.send(wire.Exporting(True))
            flush()
            self._channel.send(wire.Exporting(False))

    def _run(self, task: tasks.Task, *, is_batch: bool) -> None:
        execution = Execution(task, self._name, self._channel.send, self._parking)
        execution.session.holds_up_others = is_batch
        self._sessions[task.token] = execution.session  # first, as a notice can follow the claim
        if not self._claim(task.token):
            del self._sessions[task.token]
            return
        self._channel.flush()  # an earlier outcome may not wait for code that could hang or crash
        if task.shares_loop:
            self._start_async(execution, self._channel.send)
        elif task.is_async:  # it has the process to itself, but its globals may belong to the loop
            reply = BlockingReply()
            self._start_async(execution, reply.set_result)
            self._channel.buffer(reply.wait())
        else:
            if self._expects_short:
                execution.announce = self._hold_back
            self._end(self._channel.buffer, execution.run(self._code_loader.load))

    def _hold_back(self, began: tasks.Began) -> None:
        """Should the step hang or crash, the host finds in the activity file that it began."""
        self._activity[wire.BEGUN] = began.token
        self._channel.hold_back(began)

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

    def _start_async(self, execution: Execution, report: Callable[[tasks.Ended], None]) -> None:
        """Its code is loaded here, as an import may be slow, or need the main thread or no loop."""
        task, loaded = execution.session.task, BlockingReply()
        self._activity[wire.LOADING] = task.token
        try:
            loaded.set_result(self._code_loader.load(task.workflow))
        except BaseException as error:
            loaded.set_exception(error)
        self._activity[wire.LOADING] = 0

        def load(workflow: str) -> Program:
            return loaded.wait()  # type: ignore[no-any-return]

        self._loop.start(execution, load, partial(self._end, report))

    def _end(self, report: Callable[[tasks.Ended], None], ended: tasks.Ended) -> None:
        if self._channel.in_fork:
            _exit_as_a_script_would(ended.outcome)
        del self._sessions[ended.token]
        report(ended)

    @cached_property
    def _loop(self) -> "StepLoop":
        from perdure._step.loop import StepLoop  # asyncio is slow to import

        return StepLoop(self._activity[wire.ON_THE_LOOP :])

    def _listen(self) -> None:
        """On a thread of its own: deliver what must arrive while a step is running."""
        parser, decode = FrameParser(), Decoder(wire.Notification).decode
        while data := os.read(self._pipes.notices, READ_SIZE):
            parser.unparsed += data
            for _, body in parser.take():
                notice: wire.Notification = decode(body)
                if isinstance(notice, wire.Served):
                    self._channel.deliver(notice)
                elif isinstance(notice, wire.EarlyOutput):
                    with contextlib.suppress(OSError):
                        os.write(2, notice.data)
                elif (session := self._sessions.get(notice.token)) is None:
                    if isinstance(notice, tasks.Cancelled):
                        self._parking.drop(notice.token)
                elif isinstance(notice, wire.Stop):
                    session.cancelled = True
                    if "_loop" in vars(self):
                        self._loop.cancel(notice.token)
                else:
                    session.notify(notice)
        kill_own_group()

    def _log(self, fields: dict[str, Any]) -> None:
        if self._channel.in_fork:
            print(fields["msg"], file=sys.stderr)
        else:
            self._channel.ask(lambda request: wire.Log(request, fields))

    def _fetch(self, name: str) -> bytes | None:
        return self._channel.ask(lambda request: wire.Fetch(request, name))


def _exit_on_error(job: Callable[[], None]) -> None:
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
    """The process's entry point. `descriptors` are the fields of `Pipes`, with commas between."""
    pipes = wire.Pipes(*(forks.keep_from_forks(int(each)) for each in descriptors.split(",")))
    mark_process(pipes.lock)
    # Both are inherited from the host. With SIGCHLD ignored, every command of a step exits with 0.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    del sys.argv[1:]
    with contextlib.suppress(AttributeError):  # the host may have no standard output
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _exit_on_error(Worker(pipes).serve)
