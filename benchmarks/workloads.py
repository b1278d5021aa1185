"""Every workload, with its sizes and its targets. Titles give the full sizes, not the quick."""

from benchmarks import growth_workloads, postgres_workloads
from benchmarks.engines import DBOS_POSTGRES, DBOS_SQLITE, HUEY, PERDURE, TEMPORAL
from benchmarks.figures import Case, Comparison, Figure, Target, Workload, metric, ratio

RECOVERING = (PERDURE, DBOS_SQLITE, DBOS_POSTGRES)  # huey has no recovery, `map` or journal
EMBEDDED = (*RECOVERING, HUEY)  # Temporal's start-up, recovery and storage are its server's


def compared(case: Case, *figures: Comparison, engines: tuple[str, ...] = EMBEDDED) -> Workload:
    return Workload({engine: case._replace(engine=engine) for engine in engines}, list(figures))


def alone(case: Case, *figures: tuple[str, str, str, Target | None]) -> Workload:
    return Workload(
        {PERDURE: case},
        [Figure(title, unit, metric(PERDURE, key), target) for title, unit, key, target in figures],
    )


def tenfold(case: Case, what: str, most: float | None = 1.5) -> Workload:
    larger = case._replace(size=10 * case.size, quick_size=10 * case.quick_size)
    title = f"Cost per step, {larger.size:,} {what} against {case.size:,}"
    return Workload(
        {"small": case, "large": larger},
        [Figure(title, "x", ratio("small", "large", "rate"), most and Target("at most", most))],
    )


def on_disk(task: str, cause: str) -> Workload:
    what = f"1,000,000 runs behind {cause}"
    return alone(
        Case(f"backlogs.{task}", 1_000_000, 500),
        (f"{what}: the host's heap at its peak", "MB", "mb", Target("under", 100)),
        (f"{what}: reopening", "s", "reopen s", None),
        (f"{what}: the heap after reopening", "MB", "reopen mb", Target("under", 100)),
        (f"{what}: loaded by reopening", "runs", "loaded", None),
    )


FLOOR = "disk"
# Slow to set up, or their figures are not timings.
MEASURED_ONCE = {
    *postgres_workloads.MEASURED_ONCE,
    *growth_workloads.WORKLOADS,
    "backlog-rate",
    "backlog-workers",
    "footprint",
    "waiting",
    "waiting-functions",
    "agent",
}

WORKLOADS = {
    FLOOR: alone(
        Case("disk.commit_rate", 1000, 50),
        ("The floor: writing and syncing one page", "syncs/s", "syncs", None),
        ("The floor: a bare LMDB commit of one record", "commits/s", "commits", None),
    ),
    "bulk": compared(
        Case("throughput.bulk", 1000, 100),
        Comparison("1,000 three-step runs, by `start_many`", "steps/s", "rate", 25),
        engines=(*EMBEDDED, TEMPORAL),
    ),
    "singly": compared(
        Case("throughput.singly", 500, 50),
        Comparison("500 three-step runs, one `start` at a time", "steps/s", "rate", 8),
        engines=(*EMBEDDED, TEMPORAL),
    ),
    "latency": compared(
        Case("throughput.latency", 300, 30),
        Comparison("One step, start to result", "ms", "ms", 4),
        engines=(*EMBEDDED, TEMPORAL),
    ),
    "chain": compared(
        Case("throughput.chain", 1000, 100),
        Comparison("A chain of 1,000 steps", "steps/s", "rate", 3),
        engines=(*EMBEDDED, TEMPORAL),
    ),
    "fan-out": compared(
        Case("throughput.fan_out", 1000, 100),
        Comparison("A fan-out of 1,000 and a join", "steps/s", "rate", 10),
        engines=(*EMBEDDED, TEMPORAL),
    ),
    "activities": compared(
        Case("throughput.activities", 1000, 100),
        Comparison("A function that calls 1,000 activities", "calls/s", "rate", 4),
        engines=(*RECOVERING, TEMPORAL),
    ),
    "bulk-functions": compared(
        Case("throughput.bulk_functions", 1000, 100),
        Comparison("1,000 functions of three activities, in bulk", "calls/s", "rate", 20),
        engines=(*RECOVERING, TEMPORAL),
    ),
    "recovery": compared(
        Case("restart.recovery", 1000, 50),
        Comparison("Finishing 1,000 runs after SIGKILL", "s", "s", 5),
        engines=RECOVERING,
    ),
    "cold-start": compared(
        Case("restart.cold_start", 1, 1),
        Comparison("Import, open and first result", "ms", "ms", 2),
    ),
    "footprint": compared(
        Case("footprint.per_step", 5000, 50),
        Comparison("Stored per step, after 5,000 three-step runs", "bytes", "bytes"),
    ),
    "map": compared(
        Case("throughput.map_items", 1000, 100),
        Comparison("`wf.map` over 1,000 items", "items/s", "rate"),
        engines=RECOVERING,
    ),
    "once": compared(
        Case("throughput.once", 1000, 100),
        Comparison("1,000 calls of `ctx.once`", "calls/s", "rate"),
        engines=RECOVERING,
    ),
    "large-values": compared(
        Case("throughput.large_values", 30, 3),
        Comparison("30 three-step runs that pass on 1 MB", "steps/s", "rate"),
    ),
    "busy-host": compared(
        Case("throughput.busy_host", 20, 2),
        Comparison("20 three-step runs beside a CPU-bound thread", "steps/s", "rate"),
    ),
    "waiting": alone(
        Case("population.waiting", 100_000, 500),
        ("100,000 runs waiting for input: heap for each", "bytes", "bytes", Target("under", 1024)),
        ("100,000 runs waiting for input: added", "threads", "threads", Target("under", 10)),
        ("100,000 runs waiting for input: idle CPU", "%", "cpu", Target("under", 1)),
    ),
    "waiting-functions": alone(
        Case("population.waiting_functions", 100_000, 500),
        ("100,000 functions waiting: heap for each", "bytes", "bytes", Target("under", 1024)),
        # The cache holds 256, and the host and its workers have a few threads of their own.
        ("100,000 functions waiting: in all", "threads", "all threads", Target("under", 300)),
    ),
    "agent": alone(
        Case("long_functions.agent", 300, 30),
        ("An agent of 300 turns, each adding 1 kB: stored", "MB", "mb", Target("under", 2)),
    ),
    "open": Workload(
        {
            "empty": Case("population.open_finished", 0, 0),
            "finished": Case("population.open_finished", 100_000, 500),
            "waiting": Case("population.open_waiting", 100_000, 500),
        },
        [
            Figure("Opening an empty store", "ms", metric("empty", "ms")),
            *(
                Figure(
                    f"Opening one with 100,000 {kind} runs, against that",
                    "x",
                    ratio(kind, "empty", "ms"),
                    Target("at most", 2),
                )
                for kind in ("finished", "waiting")
            ),
        ],
    ),
    "finding": Workload(
        {
            "few": Case("finding.first_pages", 10_000, 200),
            "many": Case("finding.first_pages", 1_000_000, 1000),
        },
        [
            figure
            for by in ("tag", "two tags", "parent", "time")
            for figure in (
                Figure(
                    f"The first page by {by}, among 1,000,000 runs",
                    "ms",
                    metric("many", by),
                    Target("under", 20),
                ),
                Figure(
                    f"The first page by {by}, against that among 10,000",
                    "x",
                    ratio("many", "few", by),
                    Target("at most", 2),
                ),
            )
        ],
    ),
    "scale-runs": tenfold(Case("throughput.bulk", 2000, 30), "runs"),
    "scale-chain": tenfold(Case("throughput.chain", 1000, 20), "steps in a chain"),
    "scale-fan-out": tenfold(Case("throughput.fan_out", 1000, 20), "steps in a fan-out"),
    "scale-loop": tenfold(Case("throughput.loop", 1000, 20), "rounds of a loop"),
    "scale-sleeps": tenfold(Case("long_functions.sleeps", 300, 20), "sleeps in a function"),
    "scale-waits": tenfold(Case("long_functions.waits", 300, 20), "waits in a function"),
    "scale-children": tenfold(Case("long_functions.children", 300, 20), "children of a function"),
    "scale-crowded": tenfold(
        Case("long_functions.crowded", 10, 1), "sleeps in each of 320 functions", None
    ),
    "cpu-bound": Workload(
        {"one": Case("strain.one_worker", 40, 4), "two": Case("strain.two_workers", 40, 4)},
        [
            Figure(
                "CPU-bound steps, two workers against one",
                "x",
                ratio("two", "one", "rate"),
                Target("at least", 1.8),
            )
        ],
    ),
    "async": alone(
        Case("strain.async_sleeps", 1000, 100),
        ("1,000 async steps that each sleep 1 s", "s", "s", Target("under", 2)),
    ),
    "slow-disk": Workload(
        {"normal": Case("throughput.bulk", 3000, 100), "slow": Case("strain.slow_disk", 3000, 100)},
        [
            Figure("5 ms added to each commit, by `start_many`", "steps/s", metric("slow", "rate")),
            Figure(
                "5 ms added to each commit, against the normal rate",
                "x",
                ratio("slow", "normal", "rate"),
                Target("at least", 0.5),
            ),
        ],
    ),
    "backlog": alone(
        Case("strain.backlog", 10_000, 300),
        ("`start` behind a backlog of 10,000 runs: median", "ms", "median", None),
        ("`start` behind a backlog of 10,000 runs: longest", "ms", "longest", None),
    ),
    "fairness": alone(
        Case("backlogs.fairness", 100_000, 3000),
        ("Three 10 ms steps on an idle system: median", "ms", "idle", None),
        ("Behind another account's 100,000 such steps: median", "ms", "behind", None),
        ("Behind another account's 100,000, against idle", "x", "times", Target("at most", 5)),
    ),
    "backlog-rate": on_disk("behind_rate", "a rate limit"),
    "backlog-workers": on_disk("behind_workers", "busy workers"),
    "purge": alone(
        Case("population.purge", 100_000, 500),
        ("Purging 100,000 runs", "s", "s", None),
        ("Another account's `start` meanwhile: p99", "ms", "p99", Target("at most", 50)),
        ("Another account's `start` meanwhile: longest", "ms", "longest", Target("at most", 50)),
        ("The longest turn meanwhile", "ms", "turn", Target("at most", 50)),
        ("Peak growth of the heap meanwhile", "MiB", "mib", None),
    ),
    **growth_workloads.WORKLOADS,
    **postgres_workloads.WORKLOADS,
}
