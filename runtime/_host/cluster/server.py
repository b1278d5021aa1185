"""The owner's end of every link. It runs on the dispatcher thread, and so must never block."""

from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future

from msgspec.msgpack import Decoder, encode

from perdure._host import protocol
from perdure._host.cluster import wire
from perdure._host.cluster.placement import Placement
from perdure._host.cluster.remote import RemoteReplica
from perdure._host.dispatcher import Dispatcher
from perdure._os.framing import ProtocolError
from perdure.actors.core import logs
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.commands import Register
from perdure.storage.schema.graph import PackedGraph

Link = wire.Link[wire.ToOwner]

_decoder: Decoder[wire.ToOwner] = Decoder(wire.ToOwner)


class LinkServer:
    """Passes other processes' calls to `perform`, and their steps' reports to the placement."""

    def __init__(
        self,
        epoch: int,
        dispatcher: Dispatcher,
        placement: Placement,
        perform: Callable[[Call[object], Reply], None],
        send: wire.Send,
    ) -> None:
        self._epoch, self._dispatcher, self.engine = epoch, dispatcher, dispatcher.engine
        self._placement, self._perform, self._send = placement, perform, send
        self._links: dict[str, Link] = {}  # by peer
        self._newest: dict[str, int] = {}  # the number of each peer's last link, even if ended
        self._absent: set[str] = set()
        self._flush_is_due = False

    def expect(self, manifests: Mapping[str, wire.Manifest]) -> list[Register]:
        """Count on the replicas that were there at the takeover, and give everyone's code."""
        for name, manifest in manifests.items():
            self._add_replica(name, manifest)
        return [self._placement.merge(workflow) for workflow in self._placement.offered()]

    def receive(self, chunks: Iterable[wire.Chunk]) -> None:
        for chunk in chunks:
            peer = chunk.sender
            is_new = chunk.epoch == self._epoch and chunk.link > self._newest.get(peer, 0)
            if is_new:
                self._disconnect(peer, "has joined anew")
                self._absent.discard(peer)
                me, self._newest[peer] = self._placement.local.name, chunk.link
                self._links[peer] = Link(me, peer, self._epoch, chunk.link, _decoder, self._send)
            if (link := self._links.get(peer)) is None:
                continue
            try:
                for message in link.receive(chunk):
                    if self._links.get(peer) is link:
                        self._handle(link, message)
            except ProtocolError as error:
                logs.warning("the link to replica %s is broken: %s", peer, error)
                self._disconnect(peer, "was cut off")

    def note_live(self, live: Collection[str]) -> None:
        self._absent = {*self._newest, *self._placement.remotes}.difference(live)

    def drop_absent(self) -> None:
        """Go on without the replicas that were not live, once their last messages have come."""
        absent, self._absent = self._absent, set()
        for peer in absent:
            if peer in self._placement.remotes:
                logs.warning("replica %s is lost, since its lease has run out", peer)
            self._disconnect(peer, "was lost", has_crashed=True)
            self._remove_replica(peer)
            self._newest.pop(peer, None)

    def respond(self, link: Link, response: wire.Response) -> None:
        if self._links.get(link.peer) is link:
            link.put(response)
            if not self._flush_is_due:  # one row for all the answers of a turn
                self._flush_is_due = True
                self._dispatcher.post(self.flush)

    def flush(self) -> None:
        self._flush_is_due = False
        for link in self._links.values():
            link.flush()

    def _handle(self, link: Link, message: wire.ToOwner) -> None:
        replica = self._placement.remotes.get(link.peer)
        match message:
            case wire.Request():
                reply = _LinkReply(self, link, message.number)
                try:
                    call = protocol.decode_call(message.call)
                except Exception as error:
                    reply.set_exception(ValueError(f"the owner cannot read the call: {error}"))
                else:
                    self._perform(call, reply)
            case wire.Registration(number, graph, offer):
                registration = Register(graph, None)
                if replica is not None and offer is not None:
                    replica.manifest.offers[graph.workflow] = offer
                    registration = self._placement.merge(graph.workflow, graph)
                self.engine.call(registration, _LinkReply(self, link, number))
            case wire.Hello():
                self._greet(link, message)
            case wire.Goodbye():
                self._disconnect(link.peer, "has closed", says_goodbye=False)
                self._remove_replica(link.peer)
            case _ if replica is None:
                raise ProtocolError("it speaks of steps, but runs none")
            case wire.Leaving():
                replica.is_leaving = True
            case wire.Workers():
                replica.workers = message.tasks
            case _:
                replica.receive(message)

    def _greet(self, link: Link, hello: wire.Hello) -> None:
        if hello.manifest is not None and self.engine.options.passive:
            del self._links[link.peer]  # its calls are for the next owner
            self._dispatcher.begin_closing(0.0)
        elif hello.version != wire.VERSION:
            refusal = (
                f"the owner, {self._placement.local.name}, runs a release of perdure that this "
                "one cannot talk to; stop it, or use the same release"
            )
            self._disconnect(link.peer, "was refused", refusal=refusal)
            self._remove_replica(link.peer)
        elif hello.manifest is not None:
            before, known = self._placement.offered(), self._placement.remotes.get(link.peer)
            is_news = known is None or known.manifest != hello.manifest
            replica = known or self._add_replica(link.peer, hello.manifest)
            replica.manifest, replica.link = hello.manifest, link
            if is_news:
                self._register_again(before)

    def _add_replica(self, name: str, manifest: wire.Manifest) -> RemoteReplica:
        replica = RemoteReplica(name, manifest, self._dispatcher, self._placement.report)
        self._placement.remotes[name] = replica
        return replica

    def _remove_replica(self, name: str) -> None:
        before = self._placement.offered()
        if (gone := self._placement.remotes.pop(name, None)) is not None:
            self._register_again(before, gone.manifest)

    def _register_again(
        self, before: dict[str, PackedGraph], gone: wire.Manifest | None = None
    ) -> None:
        """Tell the engine what there is now. Code that has come may unblock runs."""
        offered = self._placement.offered()
        for workflow, graph in (before | offered).items():
            merged = self._placement.merge(workflow, None if workflow in offered else graph)
            lost = gone.offers.get(workflow) if gone else None
            has_other_graph = lost is not None and lost.graph != merged.graph
            if gone is None or has_other_graph or merged.code != self.engine.code.get(workflow):
                self.engine.call(merged, Future())

    def _disconnect(
        self,
        peer: str,
        reason: str,
        *,
        has_crashed: bool = False,
        says_goodbye: bool = True,
        refusal: str | None = None,
    ) -> None:
        if (link := self._links.pop(peer, None)) is not None and says_goodbye:
            link.put(wire.Goodbye(refusal))
            link.flush()
        if (replica := self._placement.remotes.get(peer)) is not None:
            replica.disconnect(reason, has_crashed=has_crashed)


class _LinkReply:
    """The reply to another process's call, which sends the answer under that call's number."""

    __slots__ = ("_link", "_number", "_server")

    def __init__(self, server: LinkServer, link: Link, number: int) -> None:
        self._server, self._link, self._number = server, link, number

    def set_result(self, result: object, /) -> None:
        try:
            response = wire.Response(self._number, encode(result))
        except Exception as error:
            self.set_exception(error)
        else:
            self._server.respond(self._link, response)

    def set_exception(self, exception: BaseException, /) -> None:
        if self._server.engine.ended is None:  # else the call is for the next owner to answer
            error = protocol.encode_error(exception)
            self._server.respond(self._link, wire.Response(self._number, error, True))
