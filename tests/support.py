"""Waiting with a deadline, signals between processes, and hosts that can be killed."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

DEADLINE = 30
ROOT = Path(__file__).parent.parent


def eventually(condition, timeout=DEADLINE):
    """Wait until `condition()` is true, and give what it returned."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {timeout} s"
        time.sleep(0.005)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Signals:
    """Named signals that a test and its steps share, in any process. Each keeps its every value."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def set(self, name, value=""):
        with open(self.folder / name, "a") as file:
            file.write(f"{value}\n")

    def values(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def count(self, name):
        return len(self.values(name))

    def wait(self, name, count=1, timeout=DEADLINE):
        """Wait until `name` has been set `count` times, and give its values."""
        eventually(lambda: self.count(name) >= count, timeout)
        return self.values(name)


class Hosts:
    """Runs scripts as host processes, and ends those that are left."""

    def __init__(self, folder):
        self._folder = folder
        self._processes = []

    def start(self, source, *arguments, **options):
        script = self._folder / f"host_{len(self._processes)}.py"
        script.write_text(textwrap.dedent(source))
        return self.launch(sys.executable, script, *arguments, **options)

    def launch(self, *command, **options):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}  # so that it can import this module
        defaults = {
            "stdout": subprocess.PIPE,
            "text": True,
            "env": environment,
            "cwd": self._folder,
        }
        self._processes.append(subprocess.Popen(list(map(str, command)), **defaults | options))
        return self._processes[-1]

    def run(self, source, *arguments, **options):
        """Run a script to its end, and give what it printed."""
        process = self.start(source, *arguments, **options)
        output, _ = process.communicate(timeout=2 * DEADLINE)
        assert process.returncode == 0, output
        return output

    def end_all(self):
        for process in self._processes:
            with process:
                process.kill()
