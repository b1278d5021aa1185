"""One worker process, seen from the host: its descriptors, its tickets and its exit."""

import contextlib
import os
import sys
from collections.abc import Callable
from selectors import EVENT_READ

from msgspec.msgpack import Decoder

from perdure._executors.local.launch import Launch
from perdure._executors.protocol import ExecutorHost
from perdure._os import forks
from perdure._os.framing import READ_SIZE, ProtocolError
from perdure._os.process_group import POLL_INTERVAL
from perdure._os.streams import MessageReader, MessageWriter
from perdure._worker import wire

REAP_EVERY = 1.0
MOST_OUTPUT_KEPT = 2**20  # of what a worker writes to standard error before it is ready
MOST_OUTPUT_SHOWN = 1_000


class WorkerProcess:
    """Takes over a launched worker, and passes its messages to `receive`. Only `close` blocks.

    Every end goes through `kill`, even a crash, since the rest of its process group must go too.
    `on_exit` follows once the process is gone and all that it said has been received.
    """

    def __init__(
        self,
        host: ExecutorHost,
        launch: Launch,
        receive: Callable[[wire.FromWorker], None],
        on_kill: Callable[[], None],
        on_exit: Callable[[], None],
    ) -> None:
        self._host, self._on_kill, self._on_exit = host, on_kill, on_exit
        self._group, self.pid = launch.group, launch.group.pid
        self.orders = MessageWriter(host.watch, launch.orders)
        self.notices = MessageWriter(host.watch, launch.notices)
        self._reports = MessageReader(
            host.watch, launch.reports, Decoder(wire.FromWorker), receive, self._on_pipe_end
        )
        self.is_killed = False
        self.unissued_tickets = bytearray()  # each goes with an order, at the next `flush`
        self._tickets, self._activity = launch.tickets, launch.activity
        self._descriptors = [*launch.tickets, launch.lifeline, launch.activity]
        self._sent_garbage = False
        self._output_pipe: int | None = launch.output
        self._output = bytearray()
        os.set_blocking(launch.output, False)
        host.watch(launch.output, EVENT_READ, self._read_output)
        host.call_later(REAP_EVERY, self._reap)

    def flush(self) -> None:
        if self.unissued_tickets:  # first; a worker never holds more than fit in the pipe
            os.write(self._tickets[1], self.unissued_tickets)
            del self.unissued_tickets[:]
        self.orders.flush()
        if self.notices.unsent:
            self.notices.flush()

    def take_back_tickets(self) -> list[int]:
        """The tokens of the tasks that have not begun, and now never will."""
        taken, size = bytes(self.unissued_tickets), wire.TICKET_SIZE
        self.unissued_tickets.clear()
        with contextlib.suppress(BlockingIOError):
            taken = os.read(self._tickets[0], READ_SIZE) + taken
        return [int.from_bytes(taken[i : i + size]) for i in range(0, len(taken), size)]

    def active_task(self) -> int:
        """The token of the async step that has the event loop or else is importing, or 0."""
        words = self._read_activity()
        return words[wire.ON_THE_LOOP] or words[wire.LOADING]

    def begun_task(self) -> int:
        """The token of the last step whose `Began` the worker held back, or 0."""
        return self._read_activity()[wire.BEGUN]

    @property
    def ending(self) -> str:
        """How the process ended, as the rest of a sentence about it."""
        return wire.GARBAGE if self._sent_garbage else self._group.ending

    def start_failure(self, what: str) -> str:
        """`what` the process did instead of becoming ready, with the end of its standard error."""
        self._read_output()
        tail = self._output[-MOST_OUTPUT_SHOWN:].decode(errors="replace").strip()
        return f"{sys.executable} {what}" + (f"; it wrote: {tail}" if tail else "")

    def return_early_output(self) -> None:
        """A worker that is ready has the host's standard error, where its early output belongs."""
        self._read_output()
        self._close_output()
        if self._output:
            self.notices.put(wire.EarlyOutput(bytes(self._output)))
            self._output.clear()

    def poll(self) -> bool:
        """Take in its messages. False once it has gone."""
        if not self.is_killed:
            self._reports.read()
        return not self.is_killed

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            self._on_kill()
            self._group.kill()
            self._reports.unwatch()
            self._host.call_later(0, self._await_exit)

    def close(self) -> None:
        """End it and whatever it has started, and wait for that."""
        self.is_killed = True
        self._group.kill()
        self._group.wait()
        self._release()

    def _read_activity(self) -> "memoryview[int]":
        return memoryview(os.pread(self._activity, wire.ACTIVITY_SIZE, 0)).cast("Q")

    def _on_pipe_end(self, error: ProtocolError | None) -> None:
        self._sent_garbage |= error is not None  # a step wrote to a descriptor that is not its own
        self.kill()

    def _read_output(self) -> None:
        if self._output_pipe is not None:
            with contextlib.suppress(BlockingIOError):
                self._output += (data := os.read(self._output_pipe, READ_SIZE))
                del self._output[:-MOST_OUTPUT_KEPT]
                if not data:
                    self._close_output()

    def _close_output(self) -> None:
        if self._output_pipe is not None:
            self._host.watch(self._output_pipe, 0, self._read_output)
            forks.close(self._output_pipe)
            self._output_pipe = None

    def _reap(self) -> None:
        """Its orphans may be the host's to reap, and may hide its death by keeping a pipe."""
        if not self.is_killed:
            self._group.reap()
            if self._group.has_ended:
                self.kill()
            else:
                self._host.call_later(REAP_EVERY, self._reap)

    def _await_exit(self) -> None:
        if not self._group.reap():
            self._host.call_later(POLL_INTERVAL, self._await_exit)
            return
        try:
            while self._reports.read():
                pass
            self._on_exit()
        finally:
            self._release()

    def _release(self) -> None:
        self._reports.close()
        self._close_output()
        self.orders.close()
        self.notices.close()
        while self._descriptors:
            forks.close(self._descriptors.pop())
