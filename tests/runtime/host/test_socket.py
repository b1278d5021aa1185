"""The owner's socket, given clients that are broken, slow or somebody else."""

import os
import random
import shutil
import socket
import stat

import psutil
import pytest
from msgspec.msgpack import Decoder, encode

from perdure import StorageError
from perdure._host import protocol, server, sockets
from perdure._host.protocol import Kind
from perdure.actors.protocol import commands, queries
from perdure.storage.backends.lmdb.directory import Directory
from tests.runtime.host import flows
from tests.support import DEADLINE, eventually

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")


class RawClient:
    def __init__(self, directory):
        self.socket = sockets.connect(Directory(directory))._socket
        self.socket.settimeout(DEADLINE)

    def send(self, kind, number, body):
        self.socket.sendall(sockets.HEADER.pack(kind, number, len(body)) + body)

    def answer(self):
        """The next result or error, with its number."""
        while True:
            kind, number, size = sockets.HEADER.unpack(self._read(sockets.HEADER.size))
            body = self._read(size)
            if kind in (Kind.RESULT, Kind.ERROR):
                return number, protocol.decode_error(body) if kind == Kind.ERROR else body

    def _read(self, size):
        data = b""
        while len(data) < size:
            data += (more := self.socket.recv(size - len(data)))
            assert more, "the owner hung up"
        return data


@pytest.fixture
def raw(system, directory):
    client = RawClient(directory)
    yield client
    sockets.close(client.socket)


def connections(system):
    """The owner's connections, by the callbacks that its selector has for them."""
    selector = system._port._role.join.__self__._poller._selector
    served = [getattr(key.data[1], "__self__", None) for key in list(selector.get_map().values())]
    return [each for each in served if isinstance(each, server.ClientConnection)]


def test_every_call_and_its_answer_can_be_decoded():
    kinds = protocol.plain_calls()
    assert {commands.Start, queries.ReadRecord, commands.CrashActor} < set(kinds)
    for kind in kinds:
        Decoder(protocol.result_type(kind))
    assert protocol.decode_call(encode(commands.Flush())) == commands.Flush()


def test_the_socket_is_private_and_goes_with_its_owner(system, directory):
    assert stat.S_IMODE((directory / "owner.sock").stat().st_mode) == 0o600
    system.close()
    assert not (directory / "owner.sock").exists()


def test_an_owner_whose_directory_was_made_anew_leaves_the_new_socket(open_system, directory):
    stale = open_system()
    shutil.rmtree(directory)
    open_system()
    stale.close()
    assert (directory / "owner.sock").exists()


@needs_root
def test_another_user_is_refused_whatever_the_modes_allow(system, directory, hosts):
    directory.chmod(0o711)
    (directory / "owner.sock").chmod(0o666)
    client = f"""
        import os, socket
        os.chdir({str(directory)!r})
        os.setuid({NOBODY})
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect("owner.sock")
            print(caller.makefile("rb").read())
    """
    assert "admits only user 0" in hosts.run(client)


@needs_root
def test_root_does_not_take_over_another_users_store(system, directory, connect):
    system.close()
    os.chown(directory / "data.mdb", NOBODY, NOBODY)
    with pytest.raises(StorageError, match=f"belongs to user {NOBODY}"):
        connect()


def test_an_owner_that_speaks_another_version_is_named(open_host, connect, monkeypatch):
    owner = open_host()
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    with pytest.raises(StorageError, match=f"process {owner.pid}, runs a release"):
        connect()


def test_an_oversized_message_is_refused_from_its_header(raw, system):
    raw.socket.sendall(sockets.HEADER.pack(Kind.CALL, 1, protocol.LARGEST_CALL + 1))
    assert "the limit is" in str(raw.answer()[1])
    assert raw.socket.recv(1) == b""
    assert system.start(flows.double, 1).result() == 2


def test_malformed_messages_are_each_refused(raw, system):
    good = encode(queries.FindRun("r", None, True))
    messages = [
        *((Kind.CALL, body) for body in (b"", good[:-1], good + b"x", b"\x91" * 100_000)),
        (Kind.CALL, encode(["NoSuchCall"])),
        (Kind.CALL, encode(["FindRun", 1, 2, 3])),
        (Kind.UPLOAD, good),
        (Kind.STEP_DOWN, b""),  # which only a caretaker heeds
        (200, good),
        *((Kind.CALL, random.Random(seed).randbytes(50)) for seed in range(100)),
    ]
    for number, (kind, body) in enumerate(messages, 1):
        raw.send(kind, number, body)
        answered, error = raw.answer()
        assert (answered, type(error)) == (number, ValueError)
    assert system.start(flows.double, 1).result() == 2
    assert system.stats().actor_restarts == 0


def test_a_client_that_leaves_in_mid_message_is_forgotten(system, directory):
    client = RawClient(directory)
    client.socket.sendall(sockets.HEADER.pack(Kind.CALL, 1, 100) + b"half")
    eventually(lambda: connections(system))
    sockets.close(client.socket)
    eventually(lambda: not connections(system))


def test_a_client_that_stops_reading_stalls_no_one_and_loses_nothing(raw, system, connect):
    run = system.start(flows.ask, b"x" * 50_000)
    read = encode(queries.ReadCheckpoint(run._ref))
    frames = (sockets.HEADER.pack(Kind.CALL, n, len(read)) + read for n in range(1, 1_001))
    raw.socket.sendall(b"".join(frames))
    [connection] = eventually(lambda: connections(system))
    eventually(lambda: len(connection.channel.unsent) >= server.MOST_UNSENT)
    assert connect().start(flows.double, 1).id
    assert system.start(flows.double, 2).result() == 4
    assert len(connection.channel.unsent) < 10 * 2**20  # of the 50 MB that it has asked for
    assert [raw.answer()[0] for _ in range(1_000)] == list(range(1, 1_001))


def test_opening_and_closing_leaves_no_descriptor_behind(open_system, connect):
    def cycle():
        for each in [connect(), open_system(), open_system(), connect()]:
            each.stats()
            each.close()

    cycle()
    before = psutil.Process().num_fds()
    cycle()
    assert psutil.Process().num_fds() <= before


def test_the_hosts_default_socket_timeout_changes_nothing(open_system):
    socket.setdefaulttimeout(0.001)
    try:
        open_system(flows.double)
        assert open_system().start("double", 1).result() == 2
    finally:
        socket.setdefaulttimeout(None)


def test_what_an_owner_of_the_first_release_would_ignore_is_refused(system, connect, monkeypatch):
    monkeypatch.setattr(server, "Greeting", lambda *fields: protocol.Greeting(*fields[:3]))
    system.register(flows.double)
    client = connect()
    run = client.start(flows.double, 1)
    assert (run.result(), list(client.runs()), run.history()[0].number) == (2, [run], 1)
    assert [event.number for event in run.history(after=1, limit=1)] == [2]
    for call in (
        lambda: client.start(flows.double, 1, tags={"a": "b"}),
        lambda: list(client.runs(parent=run)),
        client.count,
    ):
        with pytest.raises(StorageError, match="runs an earlier release"):
            call()
    assert system.count() == 1
