"""The workloads in which cost could outgrow the work, each at its usual size and ten times that."""

from benchmarks.figures import Case, Figure, Target, Workload, metric

LONGEST_TURN = Target("at most", 50)
FLAT = Target("at most", 1.2)
MAP_ACTIONS = (
    "running", "reading", "history", "pausing", "reloading", "cancelling", "retrying", "ending",
    "deleting", "undoing",
)  # fmt: skip
CHILD_ACTIONS = {
    "calling": "calling them",
    "ending": "when one ends",
    "cancelling": "cancelled by its parent",
}

Column = tuple[str, str, str, Target | None]  # a title with {} for the size; unit, metric, target


def at_sizes(task: str, sizes: tuple[int, ...], quick_size: int, *columns: Column) -> Workload:
    cases = {str(size): Case(f"growth.{task}", size, quick_size) for size in sizes}
    figures = [
        Figure(title.format(f"{size:,}"), unit, metric(str(size), key), target)
        for title, unit, key, target in columns
        for size in sizes
    ]
    return Workload(cases, [*figures])


def spawns(size: int) -> Workload:
    return at_sizes(
        "spawns",
        (size,),
        400,
        ("A step spawns {} runs: the longest turn", "ms", "longest", LONGEST_TURN),
        ("A step spawns {} runs: the dispatcher's time for each", "µs", "each", None),
        ("A step spawns {} runs: the host's heap at its peak", "MB", "mb", None),
    )


def retention(size: int) -> Workload:
    return at_sizes(
        "retained",
        (size,),
        400,
        ("{} runs under retention: heap", "MB", "heap", None),
        ("{} runs under retention: store", "MB", "store", None),
        *(
            (f"{{}} runs under retention: {what}, second half against first", "x", key, FLAT)
            for what in ("heap", "descriptors", "store")
            for key in [f"{what} growth"]
        ),
    )


WORKLOADS = {
    "one-key": at_sizes(
        "one_key",
        (200, 2000),
        20,
        (
            "{} runs increment one key: the most for one run",
            "executions",
            "most",
            Target("at most", 3),
        ),
    ),
    "unread": at_sizes(
        "unread",
        (1600, 16_000),
        50,
        ("`send` to a run with {} unread inputs: the dispatcher's time", "ms", "ms", None),
    ),
    "spawns": spawns(50_000),
    "spawns-large": spawns(500_000),
    "large-map": at_sizes(
        "large_map",
        (10_000, 100_000),
        300,
        *(
            (f"A map of {{}} items, {a}: the longest turn", "ms", a, LONGEST_TURN)
            for a in MAP_ACTIONS
        ),
        ("A map of {} items: Python's longest collection", "ms", "collection", None),
    ),
    "queued-items": at_sizes(
        "queued_items",
        (10_000, 100_000),
        300,
        *(
            (
                f"{{}} items wait for an activity's queue, {a}: the longest turn",
                "ms",
                a,
                LONGEST_TURN,
            )
            for a in ("running", "reading", "pausing", "cancelling")
        ),
    ),
    "children": at_sizes(
        "children",
        (5_000, 50_000),
        120,
        *(
            (f"A map with {{}} children, {what}: the longest turn", "ms", key, LONGEST_TURN)
            for key, what in CHILD_ACTIONS.items()
        ),
    ),
    "migration": at_sizes(
        "migration",
        (10_000, 100_000),
        300,
        ("Migrating {} runs: the longest turn", "ms", "longest", LONGEST_TURN),
    ),
    "retention": retention(200_000),
    "retention-large": retention(2_000_000),
}
