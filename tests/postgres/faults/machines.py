"""Replicas on machines of their own: each has a host name, and a network with a cable to a bridge.

The bridge's ports are isolated, so a replica reaches the bridge's own address and no other replica.
"""

import contextlib
import os
import subprocess
import sys

import psutil

from tests.ray.cluster import ip
from tests.support import ROOT, eventually

BRIDGE, GATEWAY = "replicas", "10.78.0.1"


def is_in_private_network():
    here = os.readlink("/proc/self/ns/net")
    return os.environ.get("OUTSIDE_NETWORK", here) != here


def build_bridge():
    assert is_in_private_network(), "run this under tests/ray/isolated"
    ip(f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge")
    ip(f"addr add {GATEWAY}/24 dev {BRIDGE}")
    ip(f"link set {BRIDGE} up")


class Machine:
    """Runs one replica. Its name is its host name, with which the replica's own name begins."""

    def __init__(self, number, url, lease, folder):
        self.name = f"m{number}"
        self.log = folder / f"{self.name}.log"
        with open(self.log, "w") as output:
            self._process = subprocess.Popen(
                [
                    *("unshare", "--net", "--uts", "sh", "-c"),
                    f'hostname {self.name} && echo unplugged && exec "$@"',
                    *("machine", sys.executable, "-m", "tests.postgres.faults.replica"),
                ],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
                cwd=ROOT,
            )
        eventually(lambda: "unplugged" in self.log.read_text())
        pid = self._process.pid
        ip(f"link add {self.name} type veth peer name eth0 netns {pid}")
        self.plug_in()
        address = f"10.78.0.{2 + number % 250}/24"
        for command in f"addr add {address} dev eth0", "link set eth0 up":
            ip(command, "nsenter", "--net", "--target", str(pid))
        with self._process.stdin as settings:
            print(url, lease, file=settings)

    def check_alive(self):
        status = self._process.poll()
        assert status is None, f"{self.name} ended with {status}:\n{self.log.read_text()[-4000:]}"

    def kill(self):
        """Its workers die with it."""
        self._process.kill()
        self._process.wait()

    def close(self, timeout):
        self._process.terminate()
        assert self._process.wait(timeout) == 0, self.log.read_text()[-4000:]

    def freeze(self, *, workers):
        host = psutil.Process(self._process.pid)
        host.suspend()
        for process in host.children(recursive=True) if workers else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        host = psutil.Process(self._process.pid)
        for process in [*host.children(recursive=True), host]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def cut_off(self):
        """Packets are lost, and neither end is told."""
        ip(f"link set {self.name} nomaster")

    def plug_in(self):
        ip(f"link set {self.name} master {BRIDGE} up")
        ip(f"link set {self.name} type bridge_slave isolated on")
