"""A real Ray cluster on one machine: a head beside the host, and nodes in other namespaces."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support import eventually

HEAD = "10.77.0.1"
PORT = 6379
TIME_TO_START = 120
BRIDGE = "cluster"
RAY_START = [
    *(str(Path(sys.executable).with_name("ray")), "start", "--block", "--disable-usage-stats"),
    *("--object-store-memory", str(80 * 2**20)),
]


def require_private_network():
    here = os.readlink("/proc/self/ns/net") if sys.platform == "linux" else None
    if here is None or os.environ.get("OUTSIDE_NETWORK", here) == here:
        raise RuntimeError("Ray is started only in a private network; use make test-ray")


def ip(command, *prefix):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


class Machine:
    """A Ray daemon and all that it starts, in a process namespace that dies with `kill`."""

    def __init__(self, log, script, *arguments, namespaces=(), **environment):
        require_private_network()
        self._log = log
        with open(log, "w") as output:
            self._process = subprocess.Popen(
                [
                    *("unshare", "--pid", "--mount-proc", "--kill-child", *namespaces),
                    *("bash", "-c", f'{script} "$@"; exit', "machine", *RAY_START, *arguments),
                ],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1", **environment},
            )

    def await_start(self):
        def has_started():
            assert self._process.poll() is None, self._log.read_text()
            return "Ray runtime started" in self._log.read_text()

        eventually(has_started, TIME_TO_START)

    def kill(self):
        if self._process.poll() is None:
            for first in psutil.Process(self._process.pid).children():
                first.kill()
            self._process.communicate()

    def freeze(self):
        stopped = set()
        while running := set(self._processes()) - stopped:  # one may start another meanwhile
            for process in running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped |= running

    def thaw(self, command=""):
        """All of its processes, or those whose command line has `command` in it."""
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if command in " ".join(process.cmdline()):
                    process.resume()

    def _processes(self):
        [first] = psutil.Process(self._process.pid).children()
        return first.children(recursive=True)


class Node(Machine):
    """It has a network namespace too, with a cable to the bridge. Its steps see `NODE` set."""

    def __init__(self, number, cpus, folder):
        self.address, self._cable = f"10.77.0.{number}", f"node{number}"
        own = folder / self._cable
        super().__init__(
            folder / f"{self._cable}.log",
            # Like another machine, it does not see the files of the head's Ray.
            f"mkdir {own}; mount --bind {own} {folder / 'ray'}; echo unplugged; read;",
            *("--address", f"{HEAD}:{PORT}", "--node-ip-address", self.address),
            *("--num-cpus", str(cpus), "--num-gpus", "1"),
            namespaces=["--net"],
            NODE=self.address,
        )
        eventually(lambda: "unplugged" in self._log.read_text())
        inside = "nsenter", "--net", "--target", str(self._process.pid)
        ip(f"link add {self._cable} type veth peer name eth0 netns {self._process.pid}")
        ip(f"link set {self._cable} master {BRIDGE} up")
        for command in (
            f"addr add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            ip(command, *inside)
        self._process.stdin.write(b"plugged in\n")
        self._process.stdin.flush()

    def cut_off(self):
        ip(f"link set {self._cable} nomaster")


class Cluster:
    """The head runs no steps. Each node has `cpus` CPUs and, as far as Ray knows, one GPU."""

    address = f"{HEAD}:{PORT}"

    def __init__(self, nodes=2, cpus=2):
        require_private_network()
        self._size, self._cpus = nodes, cpus
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))  # short, for its sockets' sake
        self._numbers = iter(range(2, 255))
        self._head, self.nodes = None, []
        ip(f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge")
        ip(f"addr add {HEAD}/24 dev {BRIDGE}")
        ip(f"link set {BRIDGE} up")

    def start(self):
        """Start whatever is not running."""
        if self._head is None:
            self._head = Machine(
                self._folder / "head.log",
                "",
                *("--head", "--port", str(PORT), "--node-ip-address", HEAD, "--num-cpus", "0"),
                *("--include-dashboard", "false", "--temp-dir", str(self._folder / "ray")),
            )
            self._head.await_start()
        while len(self.nodes) < self._size:
            self.nodes.append(Node(next(self._numbers), self._cpus, self._folder))
        for node in self.nodes:
            node.await_start()

    def node(self, address):
        return next(node for node in self.nodes if node.address == address)

    def remove(self, node):
        self.nodes.remove(node)
        node.kill()

    def stop(self):
        for node in list(self.nodes):
            self.remove(node)
        if self._head is not None:
            self._head.kill()
            self._head = None

    def close(self):
        self.stop()
        ip(f"link delete {BRIDGE}")
        shutil.rmtree(self._folder)
