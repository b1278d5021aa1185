"""What a benchmark measured, and where. Reports are drawn from this alone, and it is the JSON."""

import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Iterator
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import msgspec

from benchmarks.engines import TEMPORAL, TITLES, package_of, temporal_program
from benchmarks.figures import Comparison, Figure, OnPostgres, Round
from benchmarks.workloads import WORKLOADS

Kind = TypeVar("Kind", Figure, Comparison, OnPostgres)


class Results(msgspec.Struct):
    command: str
    machine: str
    engines: list[str]
    quick: bool
    date: str = msgspec.field(default_factory=lambda: date.today().isoformat())
    rounds: dict[str, list[Round]] = {}  # by workload
    failures: list[str] = []

    def figures(self, kind: type[Kind]) -> Iterator[tuple[Kind, list[Round]]]:
        for name, workload in WORKLOADS.items():
            for figure in workload.figures:
                if name in self.rounds and type(figure) is kind:
                    yield figure, self.rounds[name]

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def load(cls, file: Path) -> "Results":
        return msgspec.json.decode(file.read_bytes(), type=cls)

    @classmethod
    def join(cls, parts: "list[Results]") -> "Results":
        """One run from the parts that it was measured in. Rounds of the same workload add up."""
        if len(parts) == 1:
            return parts[0]
        hardware, software = zip(*(part.machine.split("; ") for part in parts), strict=True)
        if len(set(hardware)) > 1:
            raise ValueError(f"the parts are from different machines: {sorted(set(hardware))}")
        used = dict.fromkeys(name for names in software for name in names.split(", "))
        whole = cls(
            "make bench",
            f"{hardware[0]}; {', '.join(used)}",
            [name for name in TITLES if any(name in part.engines for part in parts)],
            any(part.quick for part in parts),
            max(part.date for part in parts),
        )
        for part in parts:
            whole.failures += part.failures
            for name, rounds in part.rounds.items():
                whole.rounds.setdefault(name, []).extend(rounds)
        return whole


def describe_machine(engines: list[str], postgres: bool) -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = dict.fromkeys(map(package_of, engines))
    software = [
        platform.system(),
        f"Python {platform.python_version()}",
        f"SQLite {sqlite3.sqlite_version}",
        *(f"{package} {version(package)}" for package in packages),
    ]
    if TEMPORAL in engines:
        said = subprocess.check_output([temporal_program(), "--version"], text=True)
        software += [f"Temporal Server {number}" for number in re.findall(r"Server ([\d.]+)", said)]
    if postgres:
        from benchmarks import database

        software.append(f"PostgreSQL {database.version()}")
    return f"{os.cpu_count()} cores of {_processor()}, {memory:.0f} GiB; {', '.join(software)}"


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return model[1] if model else platform.machine()
