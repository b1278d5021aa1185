"""What `@workflow` and `@activity` define. Each function is run as a graph of one step."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from types import FunctionType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from perdure._base import checks as check
from perdure._base.arguments import Arguments, as_input
from perdure._base.checks import Duration
from perdure._base.errors import MissingCode
from perdure._define.policies import Queue, Retry
from perdure._define.workflow import Workflow
from perdure.actors.protocol.code import ON_FINISH
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.storage.exports import public

R_co = TypeVar("R_co", covariant=True)
In_contra = TypeVar("In_contra", contravariant=True)


@public
class Call(Generic[R_co]):
    """A workflow function or an activity with its arguments. It has not been run.

    `fn.bind(*args, **kwargs)` makes one, and checks the arguments against the signature at once. It
    stands for `wf` and `input` in `start`, `schedule`, `call` and `spawn`.
    """

    __slots__ = ("_definition", "_input")

    def __init__(self, definition: "Definition", input: object) -> None:
        self._definition, self._input = definition, input

    def __repr__(self) -> str:
        return f"<Call of {self._definition.name!r}>"


class Bindable(Protocol):
    """Any decorated function."""

    @property
    def bind(self) -> Callable[..., Call[Any]]: ...


class Gives(Protocol[R_co]):
    """A decorated function with this result, whatever its arguments."""

    @property
    def bind(self) -> Callable[..., Call[R_co]]: ...


class TakesInput(Protocol[In_contra, R_co]):
    """A decorated function that can be started with one argument."""

    def bind(self, input: In_contra, /) -> Call[R_co]: ...


class TakesNothing(Protocol[R_co]):
    """A decorated function that can be started with no argument."""

    def bind(self) -> Call[R_co]: ...


class Definition:
    """A decorated function and its options. Called with a `Context`, it is that one step."""

    kind = ""
    any_made = False  # until then, no code need be searched for one

    def __init__(
        self, fn: Callable[..., Any], name: str | None, aliases: Iterable[str], retry: Retry
    ) -> None:
        if isinstance(fn, str):
            raise TypeError(f"@{self.kind} takes a function; to name one, pass name={fn!r}")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(
                f"{fn.__name__} cannot yield; return its result, and stream with current().emit"
            )
        self.fn = check.function(f"what @{self.kind} decorates", fn)
        self.module: str = getattr(fn, "__module__", None) or ""
        self.qualname: str = getattr(fn, "__qualname__", "")
        if name is None and not self.qualname:
            raise InvalidWorkflow(f"{fn!r} has no name of its own; pass name=...")
        self.name = check.name(f"the {self.kind}'s name", self.qualname if name is None else name)
        listed = [aliases] if isinstance(aliases, str) else aliases
        self.names = tuple(dict.fromkeys([self.name, *(check.name("an alias", a) for a in listed)]))
        Definition.any_made = True
        self._arities: set[int] = set()  # the numbers of positional arguments that have fitted
        self.retry = check.typed("retry", retry, Retry)
        self.is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))

    def __call__(self, context: Any) -> Any:
        args, kwargs = self.arguments_in(context.input)
        return self.fn(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        cached = "_signature", "workflows", "as_child"
        return {name: value for name, value in vars(self).items() if name not in cached}

    @property
    def has_own_run(self) -> bool:
        """Whether a call of it from a run is a child run."""
        return True

    @property
    def code(self) -> list[Callable[..., Any]]:
        """The user's functions that it holds."""
        held = self.fn, getattr(self, "undo", None), getattr(self, "on_finish", None)
        return [function for function in held if function is not None]

    @property
    def workflow(self) -> Workflow[Any, Any]:
        return self.workflows[0]

    @cached_property
    def workflows(self) -> list[Workflow[Any, Any]]:
        """One under its name, and one under each alias, for the runs that are stored so."""
        return [self._as_workflow(name) for name in self.names]

    def bind(self, /, *args: Any, **kwargs: Any) -> Call[Any]:
        """The function with these arguments, to be started. They are checked at once."""
        return Call(self, as_input(*self.checked(args, kwargs)))

    def checked(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, by position as far as they can be. Raises if they do not fit."""
        if (not kwargs and len(args) in self._arities) or (signature := self._signature) is None:
            return args, kwargs
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
            raise TypeError(
                f"{self.name}: {error}; it takes ({', '.join(map(str, bare))})"
            ) from None
        if not kwargs:
            self._arities.add(len(args))
        return bound.args, bound.kwargs

    def arguments_in(self, input: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that a run's input stands for. The run is blocked if they do not fit."""
        try:
            if isinstance(input, Arguments):
                return self.checked(input.args, input.kwargs)
            return self.checked(() if input is None else (input,), {})
        except TypeError as error:
            raise MissingCode(
                f"the run's arguments do not fit its function ({error}); "
                "if the function has changed, give new parameters defaults and keep the old ones, "
                "or else cancel the run and start one with the right arguments"
            ) from error

    @cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return check.signature(self.fn, follow_wrapped=False)
        except (TypeError, ValueError):  # a built-in, or a function that stayed in its host
            return None

    def _as_workflow(self, name: str) -> Workflow[Any, Any]:
        raise NotImplementedError


class WorkflowDefinition(Definition):
    """A function that decides, and is replayed from its journal."""

    kind = "workflow"

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None,
        aliases: Iterable[str],
        retry: Retry,
        timeout: Duration | None,
        executor: str,
        on_finish: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(fn, name, aliases, retry)
        self.timeout, self.executor, self.on_finish = timeout, executor, on_finish
        self.workflows  # noqa: B018 (which checks the options now)

    def _as_workflow(self, name: str) -> Workflow[Any, Any]:
        workflow: Workflow[Any, Any] = Workflow(
            name, timeout=self.timeout, on_finish=self.on_finish
        )
        workflow.step(self, name=name, retry=self.retry, executor=self.executor)
        if ON_FINISH in workflow._functions:
            finish = workflow._functions[ON_FINISH]
            workflow._functions[ON_FINISH] = finish._replace(executor=self.executor)
        return workflow


class ActivityDefinition(Definition):
    """A function that does I/O, and whose result is recorded."""

    kind = "activity"

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None,
        aliases: Iterable[str],
        retry: Retry,
        timeout: Duration | None,
        lease: Duration | None,
        queue: Queue | None,
        executor: str | None,
        undo: Callable[..., Any] | None,
    ) -> None:
        super().__init__(fn, name, aliases, retry)
        self.policy = retry._stored()
        self.timeout = check.time_limit("timeout", timeout)
        self.lease = check.time_limit("lease", lease)
        self.queue = None if queue is None else check.typed("queue", queue, Queue)._spec()
        self.executor = check.optional_name("executor", executor)
        self.undo = check.optional_function("undo", undo)
        self._queue = queue
        if inspect.isgeneratorfunction(undo) or inspect.isasyncgenfunction(undo):
            raise TypeError("undo cannot yield")

    @property
    def has_own_run(self) -> bool:
        return self.executor is not None

    def undo_objection(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why `undo` could not be called for these arguments, which is best known beforehand."""
        try:
            signature = check.signature(cast(Callable[..., Any], self.undo), follow_wrapped=False)
        except (TypeError, ValueError):
            return None
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError as error:
            return f"the undo of {self.name!r} must take a result and then its arguments ({error})"
        return None

    @cached_property
    def as_child(self) -> Workflow[Any, Any]:
        """Its graph as another run's child, whose clean-up is what undoes it."""
        return self._as_workflow(self.name, with_undo=False)

    def _as_workflow(self, name: str, *, with_undo: bool = True) -> Workflow[Any, Any]:
        workflow: Workflow[Any, Any] = Workflow(name)
        workflow.step(
            self,
            name=name,
            retry=self.retry,
            timeout=self.timeout,
            lease=self.lease,
            queue=self._queue,
            executor=self.executor or "processes",
            undo=OwnUndo(self) if with_undo and self.undo is not None else None,
        )
        return workflow


class OwnUndo:
    """The `undo` of an activity that was started by itself, as a step's."""

    def __init__(self, activity: ActivityDefinition) -> None:
        assert activity.undo is not None
        self.activity, self.fn = activity, activity.undo
        self.is_async = inspect.iscoroutinefunction(self.fn)

    def __call__(self, context: Any) -> Any:
        args, kwargs = self.activity.arguments_in(context.input)
        return self.fn(context.result(context.step, default=None), *args, **kwargs)


def definition_of(value: object) -> Definition | None:
    """What a decorator has made of a function, if `value` is the result of one."""
    found = vars(value).get("_definition") if isinstance(value, FunctionType) else None
    return found if isinstance(found, Definition) else None


def find_by_name(module: str, qualname: str) -> object:
    """What an imported module has under a dotted name, or None."""
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found


class Target(NamedTuple):
    """What is to be started, however the caller gave it."""

    workflow: Workflow[Any, Any] | str
    input: object
    definition: Definition | None = None


def target_of(wf: object, input: object) -> Target:
    """Takes a `Call`, a graph, a name, or a decorated function, for which None is no argument."""
    if isinstance(wf, Workflow | str):
        return Target(wf, input)
    if isinstance(wf, Call):
        if input is not None:
            raise TypeError(f"{wf!r} has its arguments already; give them all to bind")
        return Target(wf._definition.workflow, wf._input, wf._definition)
    if (definition := definition_of(wf)) is None:
        raise not_a_workflow("the workflow", wf)
    return target_of(definition.bind() if input is None else definition.bind(input), None)


def workflow_of(what: str, wf: object) -> Workflow[Any, Any]:
    """The graph that a graph or a decorated function is run as."""
    if (definition := definition_of(wf)) is not None:
        return definition.workflow
    if not isinstance(wf, Workflow):
        raise not_a_workflow(what, wf)
    return wf


def not_a_workflow(what: str, given: object) -> TypeError:
    is_function = isinstance(given, FunctionType)
    advice = (
        "decorate it with @workflow or @activity"
        if is_function
        else "for a function, pass fn.bind(...)"
    )
    return TypeError(f"{what} must be of type Workflow, not {type(given).__name__}; {advice}")
