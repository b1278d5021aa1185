"""What processes use, as Linux's /proc tells it."""

import os
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    heap: int  # bytes of resident anonymous memory, which leaves out the mapped store
    threads: int
    cpu: float  # seconds so far
    all_threads: int = 0  # with those of its workers


def of_process(pid: str = "self") -> Usage:
    resident, file_backed = map(int, Path("/proc", pid, "statm").read_text().split()[1:3])
    # Numbered as in proc(5), from field 3; the name before it may hold spaces.
    stat = dict(enumerate(Path("/proc", pid, "stat").read_text().rpartition(")")[2].split(), 3))
    return Usage(
        heap=(resident - file_backed) * os.sysconf("SC_PAGE_SIZE"),
        threads=int(stat[20]),
        cpu=(int(stat[14]) + int(stat[15])) / os.sysconf("SC_CLK_TCK"),
    )


def of_host_and_workers(host_pid: str = "self") -> Usage:
    """Memory and CPU time summed over a process and its children; threads of that one."""
    lists = Path("/proc", host_pid, "task").glob("*/children")
    host = of_process(host_pid)
    family = [host, *(of_process(pid) for file in lists for pid in file.read_text().split())]
    heap, threads, cpu, _ = (sum(column) for column in zip(*family, strict=True))
    return Usage(heap, host.threads, cpu, threads)
