"""Types the commands of the tutorial, and compares what they print with the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import DEADLINE, ROOT, eventually

PAGE = (ROOT / "docs/tutorial.md").read_text()
READS = ("perdure ls", "perdure show", "grep")  # which a reader repeats if the host is not done


def words(output):
    return re.sub(r"\d{4}-\d\d-\d\d [\d:]{8}|[\d.]+ m?s\b", "TIME", output).split()


def test_the_tutorial_prints_what_it_shows(hosts, tmp_path):
    for source, name in re.findall(r"^```python\n(# (\S+)\n.*?)^```", PAGE, re.M | re.S):
        (tmp_path / name).write_text(source)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log = tmp_path / "host.log"
    log.touch()

    def printed(command):
        shell = hosts.launch("sh", "-c", command, env=environment, stderr=subprocess.STDOUT)
        return words(shell.communicate(timeout=DEADLINE)[0])

    def follow(command, shown, host):
        """Give the host that is in the background afterwards."""
        if command.startswith("export "):
            environment.update([command.split()[1].split("=")])
        elif command.endswith("&"):
            before = log.read_text().count("serving")
            host = hosts.launch("sh", "-c", f"exec {command[:-1]}", env=environment)
            eventually(lambda: log.read_text().count("serving") > before)
        elif command.startswith("kill "):
            assert printed(command.replace("$!", str(host.pid))) == []
            host.wait(DEADLINE)
        elif command.startswith(READS):
            eventually(lambda: printed(command) == words(shown))
        else:
            assert printed(command) == words(shown)
        return host

    host = None
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", PAGE, re.M):
        host = follow(command, shown, host)
    assert log.read_text().count("serving") == 2
