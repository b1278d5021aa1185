"""A replica's term as the owner: the engine, on its dispatcher, for as long as the lease holds."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial

from msgspec.structs import replace

from perdure._base.pending import PendingRequests
from perdure._host.cluster import wire
from perdure._host.cluster.inbox import Inbox
from perdure._host.cluster.local import LocalCode
from perdure._host.cluster.placement import Placement
from perdure._host.cluster.server import LinkServer
from perdure._host.dispatcher import Dispatcher
from perdure._host.pending import PendingCall
from perdure.actors.core.replies import answer
from perdure.actors.protocol.commands import Register
from perdure.actors.protocol.options import Options
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.backend import PostgresBackend
from perdure.storage.backends.postgres.lease import Lease


class Owning:
    """`others` are the live replicas that run steps. Any thread may use it.

    This process's calls stay in `unanswered` until they are answered, for the next owner.
    """

    def __init__(
        self,
        store: PostgresStore,
        lease: Lease,
        name: str,
        code: LocalCode,
        options: Options,
        others: Mapping[str, wire.Manifest],
        send: wire.Send,
        wake: Callable[[], None],
    ) -> None:
        self.lease, self._wake = lease, wake
        self.has_ended = self._has_noted_live = False
        self.unanswered: PendingRequests[PendingCall] = PendingRequests()
        self._placement = Placement(name, code)
        options = replace(options, survivors=(name, *others))
        with contextlib.ExitStack() as on_failure:
            backend = PostgresBackend(store, lease)
            on_failure.callback(backend.close)
            self.last_batch = lease.last_batch  # as it was found
            self.dispatcher = dispatcher = Dispatcher(
                backend, self._placement, options, code.lock, contextlib.nullcontext(), self._end
            )
            on_failure.callback(dispatcher.release)
            self.engine = dispatcher.engine
            self.inbox = Inbox(dispatcher, backend.consume_inbox, wake)
            self._server = LinkServer(
                lease.epoch, dispatcher, self._placement, self.inbox.perform, send
            )
            self.recovered: Future[object] = Future()
            self.recovered.add_done_callback(lambda _: wake())
            self.engine.open(self._server.expect({} if options.passive else others), self.recovered)
            dispatcher.call_later(0.0, self._watch_lease)
            dispatcher.start()
            on_failure.pop_all()

    def submit(self, pending: PendingCall) -> None:
        call, reply = pending.remainder(), _OwnReply(self, self.unanswered.add(pending))
        if type(call) is Register and call.code is not None and self.runs_steps:
            self.dispatcher.post(partial(self._register, call, reply))
        else:
            self.inbox.perform(replace(call, code=None) if type(call) is Register else call, reply)

    @property
    def runs_steps(self) -> bool:
        return not self.engine.options.passive

    def receive(self, chunks: list[wire.Chunk]) -> None:
        self.dispatcher.post(partial(self._server.receive, chunks))

    def note_live(self, live: Collection[str]) -> None:
        self.dispatcher.post(partial(self._server.note_live, live))
        self._has_noted_live = True

    def note_all_received(self) -> None:
        """A replica that closes is no longer listed, but its last results may be yet to come."""
        if self._has_noted_live:
            self._has_noted_live = False
            self.dispatcher.post(self._server.drop_absent)

    def depose(self) -> None:
        self.lease.end()
        self.dispatcher.post(self.lease.require)

    def _register(self, call: Register, reply: "_OwnReply") -> None:
        self.engine.call(self._placement.merge(call.graph.workflow, call.graph), reply)

    def _watch_lease(self) -> None:
        """Timers fire before calls are taken, so an owner that was frozen answers none."""
        self.lease.require()
        self.dispatcher.call_later(self.lease.left(), self._watch_lease)

    def _end(self) -> None:
        self._server.flush()
        self.has_ended = True
        self._wake()


class _OwnReply:
    """The reply to one of this process's calls."""

    __slots__ = ("_number", "_term")

    def __init__(self, term: Owning, number: int) -> None:
        self._term, self._number = term, number

    def set_result(self, result: object, /) -> None:
        if (pending := self._term.unanswered.pop(self._number)) is not None:
            answer(pending.reply, result)

    def set_exception(self, exception: BaseException, /) -> None:
        if self._term.engine.ended is None:  # else the call is for the next owner to answer
            self.set_result(exception)
