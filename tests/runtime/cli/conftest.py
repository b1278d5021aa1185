import contextlib
import json
import os
import pty
import sys
from typing import NamedTuple

import pytest

from perdure._cli.main import main
from tests.runtime.cli import flows


class Ended(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def data(self):
        [row] = self.rows
        return row

    def line(self, start):
        """The one line that begins so, with its runs of spaces folded."""
        [line] = [line for line in self.out.splitlines() if line.startswith(start)]
        return " ".join(line.split())

    def is_error(self, code, words):
        assert (self.code, self.err.count("\n")) == (code, 1), self
        assert self.err.startswith("perdure: ") and words in self.err, self
        return True


@pytest.fixture
def cli(directory, capsys, monkeypatch):
    """Runs a command in this process, on `directory`."""
    monkeypatch.setenv("PERDURE_DIR", str(directory))

    def cli(*arguments):
        code = main([str(argument) for argument in arguments])
        return Ended(code, *capsys.readouterr())

    return cli


@pytest.fixture
def host(open_system):
    return open_system(*flows.ALL)


@pytest.fixture(params=["beside a host", "with no host"])
def hand_over(request, host):
    """Call this once the store is prepared. It says whether the host stays."""

    def hand_over():
        if request.param == "with no host":
            host.close()
        return request.param == "beside a host"

    return hand_over


@pytest.fixture
def launch(hosts, directory):
    """Starts a command in a process of its own."""

    def launch(*arguments, **options):
        command = sys.executable, "-m", "perdure", "--dir", directory, *arguments
        return hosts.launch(*command, **{"stderr": -1} | options)

    return launch


@pytest.fixture
def on_terminal(launch, monkeypatch):
    """Runs a command on a terminal, and gives its exit code and all that the terminal got."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def on_terminal(*arguments, typed=b""):
        ours, theirs = pty.openpty()
        process = launch(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux reports the end
            while chunk := os.read(ours, 65536):
                shown += chunk
        os.close(ours)
        return process.wait(), shown.decode()

    return on_terminal
