"""The workloads on PostgreSQL. Each timing is taken on loopback, and again over a slower link."""

from benchmarks.engines import DBOS_POSTGRES, PERDURE_POSTGRES
from benchmarks.figures import Case, Figure, OnPostgres, Target, Workload, metric, ratio

DELAY = 0.002
LEASE = 5  # the default


def ours(task: str, size: int, quick_size: int, delay: float = 0) -> Case:
    return Case(task, size, quick_size, PERDURE_POSTGRES, delay)


def alone(case: Case, *figures: tuple[str, str, str, Target | None]) -> Workload:
    return Workload(
        {PERDURE_POSTGRES: case},
        [
            Figure(f"PostgreSQL, {title}", unit, metric(PERDURE_POSTGRES, key), target)
            for title, unit, key, target in figures
        ],
    )


def timings(delay: float) -> dict[str, Workload]:
    suffix, link = (f"-{1000 * delay:g}ms", f", +{1000 * delay:g} ms") if delay else ("", "")

    def beside_dbos(task: str, sizes: tuple[int, int], *figures: OnPostgres) -> Workload:
        case = ours(f"throughput.{task}", *sizes, delay)
        cases = {PERDURE_POSTGRES: case, DBOS_POSTGRES: case._replace(engine=DBOS_POSTGRES)}
        return Workload(cases, list(figures))

    def rate(title: str, lead: float, unit: str = "steps/s") -> OnPostgres:
        return OnPostgres(title + link, unit, "rate", lead)

    latency = beside_dbos(
        "latency",
        (100, 20),
        OnPostgres(f"One step, start to result, on the owner{link}", "ms", "ms", 1.5),
        OnPostgres(f"The same from another replica{link}", "ms", "ms", 1, ours="follower"),
    )
    latency.cases["follower"] = ours("replicas.follower_latency", 100, 20, delay)
    chain = beside_dbos(
        "chain",
        (1000, 50),
        rate("A chain of 1,000 steps", 1.5),
        OnPostgres(f"A function of 1,000 activities{link}", "calls/s", "rate", 1.5, "function"),
    )
    chain.cases["function"] = ours("throughput.activities", 1000, 50, delay)
    workloads = {
        "bulk": beside_dbos("bulk", (1000, 50), rate("1,000 three-step runs, in bulk", 10)),
        "singly": beside_dbos(
            "singly", (300, 30), rate("300 three-step runs, one `start` at a time", 3)
        ),
        "chain": chain,
        "latency": latency,
        "replicas": Workload(
            {
                "one": ours("replicas.one_replica", 240, 20, delay),
                "three": ours("replicas.three_replicas", 240, 20, delay),
            },
            [
                Figure(
                    f"PostgreSQL, steps of 50 ms: three replicas against one{link}",
                    "x",
                    ratio("three", "one", "rate"),
                    Target("at least", 2.5),
                )
            ],
        ),
        "takeover": alone(
            ours("replicas.takeover", 100_000, 200, delay),
            (f"takeover with 100,000 waiting runs{link}", "s", "s", Target("at most", LEASE + 1)),
        ),
    }
    return {f"pg-{name}{suffix}": workload for name, workload in workloads.items()}


WORKLOADS = {
    **timings(0),
    **timings(DELAY),
    "pg-idle": alone(
        ours("replicas.idle", 10, 1),
        *(
            (f"an idle {role}: {what}", unit, f"{role} {key}", target)
            for role in ("owner", "follower")
            for what, unit, key, target in [
                ("CPU", "%", "cpu", Target("under", 1)),
                ("open", "connections", "connections", Target("at most", 3)),
                ("sent", "queries/s", "queries", None),
            ]
        ),
    ),
    "pg-retention": alone(
        ours("replicas.retention", 1_000_000, 400),
        ("1,000,000 runs that are kept for 10 s: rate", "runs/s", "rate", None),
        ("their tables at the peak", "MB", "mb", None),
        ("the peak of the second half, against the first", "x", "growth", Target("at most", 1.2)),
    ),
}
MEASURED_ONCE = {"pg-takeover", "pg-takeover-2ms", "pg-idle", "pg-retention"}
GROUPS = {"postgres": [name for name in WORKLOADS if name != "pg-retention"]}
