"""A worker process. Its main thread runs plain steps, and hands async ones to an event loop."""

import contextlib
import fcntl
import itertools
import logging
import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.msgpack import Decoder

from perdure import _forks
from perdure._replies import BlockingReply
from perdure._step.runner import Execution
from perdure._step.session import Session
from perdure._worker import logs, wire
from perdure._worker.library import Library
from perdure.actors import tasks

if TYPE_CHECKING:
    from perdure._step.loop import StepLoop


class Worker:
    def __init__(self, pipes: wire.Pipes) -> None:
        self._pipes = pipes
        self._pid = os.getpid()
        self._name = f"pid {self._pid}"
        self._library = Library(self._fetch)
        self._sessions: dict[int, Session] = {}
        self._requests = itertools.count()
        self._awaited: dict[int, BlockingReply] = {}
        self._unsent = bytearray()
        self._sending = threading.RLock()
        self._ticket = b""
        self._levels: dict[str, int] = {}

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="perdure-notices", daemon=True).start()
        logging.root.addHandler(logs.Forwarder(self._log))
        self._send(wire.Ready())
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
            self._flush()

    def _run(self, task: tasks.Task) -> None:
        execution = Execution(task, self._name, self._send)
        self._sessions[task.token] = execution.session  # first, as a notice can follow the claim
        if not self._claim(task.token):
            del self._sessions[task.token]
            return
        if not self._library.is_loaded(task.workflow):
            self._flush()  # an import may be slow, or crash
        if task.shares_loop:
            self._loop.start(execution, self._library.load, self._end_async)
            return
        if task.is_async:  # it has the process to itself, but its globals may belong to the loop
            reply = BlockingReply()
            self._loop.start(execution, self._library.load, reply.set_result)
            ended = reply.wait()
        else:
            ended = execution.run(self._library.load)
        if os.getpid() != self._pid:
            os._exit(0)  # the step forked, and this is its child
        del self._sessions[task.token]
        with self._sending:
            wire.frame_into(self._unsent, ended)  # it goes with the next task's beginning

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

    @cached_property
    def _loop(self) -> "StepLoop":
        from perdure._step.loop import StepLoop  # asyncio is slow to import

        return StepLoop(memoryview(mmap.mmap(self._pipes.blame, wire.TICKET_SIZE)).cast("Q"))

    def _end_async(self, ended: tasks.Ended) -> None:
        del self._sessions[ended.token]
        self._send(ended)

    def _listen(self) -> None:
        notices: wire.Frames[wire.Interjection] = wire.Frames(Decoder(wire.Interjection))
        while data := os.read(self._pipes.notices, wire.READ_SIZE):
            for notice in notices.feed(data):
                if isinstance(notice, wire.Served):
                    self._awaited.pop(notice.request).set_result(notice.value)
                elif (session := self._sessions.get(notice.token)) is None:
                    pass
                elif isinstance(notice, wire.Stop):
                    session.cancelled = True
                    if "_loop" in vars(self):
                        self._loop.cancel(notice.token)
                else:
                    session.notify(notice)
        _die()

    def _log(self, fields: dict[str, Any]) -> None:
        if os.getpid() == self._pid:
            self._ask_host(lambda request: wire.Log(request, fields))
        else:  # a step's forked child has no line to the host
            print(fields["msg"], file=sys.stderr)

    def _fetch(self, name: str) -> bytes | None:
        is_worker = os.getpid() == self._pid
        return self._ask_host(lambda request: wire.Fetch(request, name)) if is_worker else None

    def _ask_host(self, question: Callable[[int], tasks.Message]) -> bytes | None:
        request, reply = next(self._requests), BlockingReply()
        self._awaited[request] = reply
        self._send(question(request))
        return reply.wait()  # type: ignore[no-any-return]

    def _send(self, message: tasks.Message) -> None:
        with self._sending:
            wire.frame_into(self._unsent, message)
            self._flush()

    def _flush(self) -> None:
        with self._sending:
            try:
                while self._unsent:
                    del self._unsent[: os.write(self._pipes.reports, self._unsent)]
            except BrokenPipeError:
                _die()


def _die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise SystemExit


def _tie_to_host(lifeline: int) -> None:
    """Have the kernel end this process group when the host dies, even inside a C call.

    Elsewhere than on Linux, that is left to the thread that reads notices.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(descriptors: str) -> None:
    pipes = wire.Pipes(*(_forks.keep_from_forks(int(each)) for each in descriptors.split(",")))
    _tie_to_host(pipes.lifeline)
    del sys.argv[1:]
    with contextlib.suppress(AttributeError):  # the host may have no standard output
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    Worker(pipes).serve()
