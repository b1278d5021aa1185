"""Short ways to write graphs, events and states. Steps are nodes 0, 1, 2… in the order given."""

from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events as e
from perdure.storage.schema.graph import Graph, RetryPolicy, StepSpec
from perdure.storage.schema.values import ErrorInfo

ERROR = ErrorInfo("ValueError", "declined")
RETRY = RetryPolicy(attempts=3, delay=1, factor=2, max_delay=60, jitter=0, crashes=3)
COMPLETED = e.Verdict(e.RunStatus.COMPLETED, b"result")
FAILED = e.Verdict(e.RunStatus.FAILED, reason="it broke", error=ERROR)
CANCELLED = e.Verdict(e.RunStatus.CANCELLED, reason="stop")


def step(name, *after, retry=RETRY, **options):
    return StepSpec(name, after, retry, **options)


def graph(*steps, **options):
    return Plan(Graph("flow", steps, len(steps) - 1, **options))


ONE = graph(step("a"))
TIMED = graph(step("a"), timeout=10)
PAIR = graph(step("a"), step("b"))
CHAIN = graph(step("a"), step("b", 0), step("c", 1))
DIAMOND = graph(step("a"), step("b", 0), step("c", 0), step("d", 1, 2))
MAP = graph(step("a"), step("each", 0, over=0))  # its items are nodes 2, 3…
COLLECTING = graph(step("a"), step("each", 0, over=0, collect=True))
UNDOABLE_MAP = graph(step("a"), step("each", 0, over=0, undoable=True))
SAGA = graph(step("a", undoable=True), step("b", 0, undoable=True))  # its undos are nodes 2 and 3
FINISHING = graph(step("a"), on_finish=step("on_finish"))


def start(**options):
    return e.RunStarted(0, b"graph", b"input", b"nonce", **options)


def fold(plan, log=()):
    """The state after `log`. Unless that begins with its own start, the run starts at time 0."""
    first, *rest = log if log and isinstance(log[0], e.RunStarted) else [start(), *log]
    state = RunState.begin(plan, first)
    for event in rest:
        state.apply(event)
    return state


def folded(state, decision):
    """The decision's events, each folded before the next is asked for."""
    events = []
    for event in decision:
        state.apply(event)
        events.append(event)
    return events


def began(node):
    return e.StepStarted(1, node, "worker")


def done(node, value=b"value"):
    return e.StepCompleted(1, node, value)


def skipped(node):
    return e.StepSkipped(1, node, "not needed")


def failed(node):
    return e.StepFailed(1, node, ERROR)


def waits(node, name=None, until=None):
    return e.StepWaiting(1, node, e.Wait("key", name, until))


def opens(key, *inputs, until=None, node=0):
    return e.EntryChanged(1, node, key, e.Entry(site=e.Site(inputs=inputs), open=True, until=until))


def answered(key, value=b"value", node=0):
    return e.EntryRecorded(1, node, key, e.Entry(value))


def cancelled(key):
    return e.EntryChanged(1, 0, key, e.Entry(open=True, cancelled=True))


def retries(node, until=5):
    return e.StepRetrying(1, node, ERROR, until, True)


def decided(verdict, by=None):
    return e.RunDecided(1, verdict, by=by)


EXPANDED = [done(0), e.MapExpanded(1, 1, [b"x", b"y"])]
CLEANING_UP = [decided(FAILED), e.CleanupBegan(1)]
