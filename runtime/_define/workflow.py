"""Defining a workflow."""

import inspect
import time
from collections.abc import Callable, Iterable
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from perdure._base import checks as check
from perdure._base.checks import MAX_STEPS, Duration
from perdure._base.generics import In, Out
from perdure._define.graph import Function, Step, StepRef, build_graph
from perdure._define.policies import Queue, Retry
from perdure.actors.protocol.code import ON_FINISH, UNDO
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.storage.exports import public
from perdure.storage.schema.graph import Graph, PackedGraph, StepSpec

F = TypeVar("F", bound=Callable[[Any], Any])
M = TypeVar("M", bound=Callable[[Any, Any], Any])

DEFAULT_RETRY = Retry()
IMPORTED_AT = time.time()  # a file that changes later may differ from the module loaded from it


class StepOptions(TypedDict, total=False):
    """The options of `wf.step` and `wf.map`, for type checkers."""

    name: str | None
    after: Iterable[StepRef] | StepRef
    retry: Retry
    timeout: Duration | None
    lease: Duration | None
    executor: str
    undo: Callable[..., Any] | None
    queue: Queue | None


@public
class Workflow(Generic[In, Out]):
    """A named graph of steps. `Workflow[In, Out]` gives the types of its input and result.

    A cycle, an unknown or repeated name, or an empty graph raises `InvalidWorkflow` before anything
    runs.

    Args:
        name: What stored runs know it by.
        result: The step whose result is the run's. By default it is the last one declared.
        max_concurrent: The most steps and map items of one run that execute at once.
        timeout: A durable deadline, from when the run begins. When it passes, the run fails and its
            steps are killed. Time spent paused, blocked or behind a gate does not count; after a
            gate, the deadline may be late by 1% of the time gated.
        fail_fast: Whether a failed step ends the run at once, and not after its other branches.
        on_finish: Is called with a `Context` when the run has ended, however it ended.
    """

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(GenericAlias)  # so that `Out` can be left out

    def __init__(
        self,
        name: str,
        *,
        result: StepRef | None = None,
        max_concurrent: int | None = None,
        timeout: Duration | None = None,
        fail_fast: bool = False,
        on_finish: Callable[[Any], Any] | None = None,
    ) -> None:
        self.name = check.name("the workflow's name", name)
        self._result = None if result is None else _reference("result", result)
        self._steps: dict[str, Step] = {}
        self._functions: dict[str, Function] = {}  # by the engine's key for each
        self._packed: PackedGraph | None = None
        finish = None
        if on_finish is not None:
            self._functions[ON_FINISH] = Function(_body("on_finish", on_finish, "ctx"))
            finish = StepSpec("on_finish", (), DEFAULT_RETRY._stored())
        self._outline = Graph(
            self.name,
            (),
            0,
            check.optional_count("max_concurrent", max_concurrent),
            check.time_limit("timeout", timeout),
            check.typed("fail_fast", fail_fast, bool),
            finish,
        )

    def __repr__(self) -> str:
        return f"<Workflow {self.name!r}>"

    @classmethod
    def sequence(cls, name: str, steps: Iterable[Callable[[Any], Any]], **options: Any) -> Self:
        """A graph in which each function of `steps` runs after the one before.

        The options are the workflow's, and `retry`, `lease`, `executor` and `queue` for every step.
        """
        each = {k: options.pop(k) for k in ("retry", "lease", "executor", "queue") if k in options}
        workflow = cls(name, **options)
        previous: list[StepRef] = []
        if not isinstance(steps, Iterable):
            raise TypeError("steps takes several functions; put them in a list")
        for function in steps:
            previous = [workflow.step(check.function("a step", function), after=previous, **each)]
        return workflow

    @overload
    def step(self, fn: F, **options: Unpack[StepOptions]) -> F: ...
    @overload
    def step(self, fn: None = None, **options: Unpack[StepOptions]) -> Callable[[F], F]: ...
    def step(self, fn: Any = None, **options: Unpack[StepOptions]) -> Any:
        """Add `fn(ctx)` as a step, and return it unchanged. It is a decorator or a plain call.

        The function may be plain or async, but not a generator. A decorator that is placed above
        this one is not part of the step, so put yours below it.

        Args:
            name: What stored runs know it by. By default it is the function's name.
            after: The steps that it waits for, each by its function or its name.
            retry: How often it is tried. The default is `Retry()`.
            timeout: The longest that one execution may take.
            lease: The longest time between its calls of `progress`, after which it counts as lost.
            executor: The name of the executor that it runs on. The default is "processes".
            undo: Is called as `undo(ctx)` if the run fails or is cancelled.
            queue: Limits its executions over all runs.
        """
        _refuse_unknown(options)
        if fn is None:
            return lambda fn: self.step(fn, **options)
        self._add(fn, None, False, **options)
        return fn

    @overload
    def map(
        self, fn: M, *, over: StepRef, on_error: str = "fail", **options: Unpack[StepOptions]
    ) -> M: ...
    @overload
    def map(
        self, *, over: StepRef, on_error: str = "fail", **options: Unpack[StepOptions]
    ) -> Callable[[M], M]: ...
    def map(
        self,
        fn: Any = None,
        *,
        over: StepRef,
        on_error: str = "fail",
        **options: Unpack[StepOptions],
    ) -> Any:
        """Add a step that calls `fn(ctx, item)` for each item of step `over`'s result.

        Its result is a list in the same order. With `on_error="collect"`, a failed item's place
        holds its `ErrorInfo`. It takes the options of `step`, and its `undo` takes `(ctx, item)`.
        """
        _refuse_unknown(options)
        if fn is None:
            return lambda fn: self.map(fn, over=over, on_error=on_error, **options)
        collect = check.one_of("on_error", on_error, ("fail", "collect")) == "collect"
        self._add(fn, _reference("over", over), collect, **options)
        return fn

    def _add(
        self,
        fn: Callable[..., Any],
        over: StepRef | None,
        collect: bool,
        /,
        *,
        name: str | None = None,
        after: Iterable[StepRef] | StepRef = (),
        retry: Retry = DEFAULT_RETRY,
        timeout: Duration | None = None,
        lease: Duration | None = None,
        executor: str = "processes",
        undo: Callable[..., Any] | None = None,
        queue: Queue | None = None,
    ) -> None:
        if isinstance(fn, str):
            raise TypeError(f"a step must be a function; to name one, pass name={fn!r}")
        parameters = ("ctx",) if over is None else ("ctx", "item")
        name = self._new_name(_body("a step", fn, *parameters), name)
        if undo is not None:
            _body("undo", undo, *parameters)
        listed = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        parents = [_reference("after", parent) for parent in listed]
        spec = StepSpec(
            name,
            (),
            check.typed("retry", retry, Retry)._stored(),
            check.time_limit("timeout", timeout),
            check.time_limit("lease", lease),
            undoable=undo is not None,
            collect=collect,
        )
        limits = None if queue is None else check.typed("queue", queue, Queue)._spec()
        self._functions[name] = Function(
            fn, check.name("executor", executor), limits, retry.give_up_on
        )
        if undo is not None:
            self._functions[UNDO + name] = Function(undo, executor, limits, retry.give_up_on)
        self._steps[name] = Step(spec, fn, parents, over)
        self._packed = None

    def _new_name(self, fn: Callable[..., Any], name: str | None) -> str:
        if name is None and (name := getattr(fn, "__name__", None)) is None:
            raise InvalidWorkflow(f"{fn!r} has no name of its own; pass name=...")
        name = check.name("the step's name", name)
        if name in self._steps:
            raise InvalidWorkflow(
                f"workflow {self.name!r} already has a step {name!r}; pass another name=..."
            )
        if len(self._steps) == MAX_STEPS:
            raise InvalidWorkflow(
                f"workflow {self.name!r} would have {MAX_STEPS + 1} steps and the limit is "
                f"{MAX_STEPS}; split it into child runs"
            )
        return name

    def _graph(self) -> PackedGraph:
        """The same object, until a step is added."""
        if self._packed is None:
            self._packed = PackedGraph.of(build_graph(self._outline, self._steps, self._result))
        return self._packed


def without_code(graph: PackedGraph) -> Workflow:
    """What a workflow becomes in a worker: enough to start it."""
    workflow: Workflow = Workflow(graph.workflow)
    workflow._packed = graph
    return workflow


def graph_or_name(workflow: "Workflow[Any, Any] | str") -> PackedGraph | str:
    if isinstance(workflow, str):
        return check.name("the workflow's name", workflow)
    return check.typed("the workflow", workflow, Workflow)._graph()


def _body(what: str, fn: Callable[..., Any], *parameters: str) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{what} cannot yield; return its result, and stream with ctx.emit")
    return check.taking(what, fn, *parameters)


def _refuse_unknown(options: StepOptions) -> None:
    for option in options:
        if option not in StepOptions.__optional_keys__:
            known = ", ".join(StepOptions.__annotations__)
            raise TypeError(f"a step has no option {option!r}; its options are {known}")


def _reference(what: str, step: StepRef) -> StepRef:
    if not isinstance(step, str) and not callable(step):
        raise TypeError(f"{what} takes steps, by function or name, not {type(step).__name__}")
    return step
