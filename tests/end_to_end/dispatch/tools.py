"""Workflows that note the order in which they ran, and reading the metrics."""

from prometheus_client.parser import text_string_to_metric_families

from perdure import Queue, Workflow

HOUR = 3600
HOURLY = Queue("hourly", rate=1, per=HOUR)


def noting(order, name="noting", steps=1, **options):
    """Each of its steps, which run on threads one after another, adds the input to `order`."""
    wf = Workflow(name)
    for n in range(steps):
        after = [str(n - 1)] if n else []
        chosen = {"executor": "threads"} | options
        wf.step(lambda ctx: order.append(ctx.input), name=str(n), after=after, **chosen)
    return wf


def finish(runs):
    """With no timeout, since a simulated system may take hours. It refuses an endless wait."""
    return [run.result() for run in runs]


def metrics(system):
    """Each sample under its name, without the prefix, and its labels' values."""
    families = text_string_to_metric_families(system.stats().prometheus())
    return {
        (sample.name.removeprefix("perdure_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
