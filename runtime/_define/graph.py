"""Turns declared steps into a graph, or says why they do not make one."""

import graphlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from perdure.actors.protocol.code import QueueSpec
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.storage.schema.graph import Graph, StepSpec

StepRef: TypeAlias = str | Callable[..., Any]


class Function(NamedTuple):
    """A user's function, and where it runs."""

    call: Callable[..., Any]
    executor: str = "processes"
    queue: QueueSpec | None = None
    give_up_on: tuple[type[BaseException], ...] = ()


class Step(NamedTuple):
    """A step as it was declared, before the graph is checked."""

    spec: StepSpec  # with no positions yet
    call: Callable[..., Any]
    after: list[StepRef]
    over: StepRef | None


class StepNames:
    """Finds the name of the step that a function stands for."""

    def __init__(self, steps: Iterable[tuple[str, Callable[..., Any]]]) -> None:
        self._names: dict[Hashable, list[str]] = {}
        for name, function in steps:
            for key in _keys(function):
                self._names.setdefault(key, []).append(name)

    def of(self, step: StepRef, *, exactly: bool = False) -> str:
        """Raises LookupError. Unless `exactly`, a shipped copy of the function will do."""
        if isinstance(step, str):
            return step
        keys = _keys(step)[: 1 if exactly else None]
        names = next((self._names[key] for key in keys if key in self._names), [])
        if len(names) != 1:
            problem = "several steps; refer to one by name" if names else "not one of its steps"
            raise LookupError(f"{getattr(step, '__name__', step)!r} is {problem}")
        return names[0]


def _keys(function: Callable[..., Any]) -> list[Hashable]:
    keys: list[Hashable] = [function if isinstance(function, Hashable) else id(function)]
    if code := getattr(function, "__code__", None):
        keys.append((code.co_filename, code.co_qualname, code.co_firstlineno))
    return keys


def build_graph(outline: Graph, steps: Mapping[str, Step], result: StepRef | None) -> Graph:
    workflow = f"workflow {outline.workflow!r}"
    if not steps:
        raise InvalidWorkflow(f"{workflow} has no steps; add one with @workflow.step")
    names = StepNames((name, step.call) for name, step in steps.items())
    positions = {name: position for position, name in enumerate(steps)}

    def position(step: StepRef) -> int:
        try:
            return positions[names.of(step, exactly=True)]
        except KeyError:
            raise InvalidWorkflow(f"{workflow} has no step {step!r}; check the name") from None
        except LookupError as error:
            raise InvalidWorkflow(f"in {workflow}, {error}") from None

    specs = []
    for step in steps.values():
        over = None if step.over is None else position(step.over)
        parents = [*map(position, step.after), *([] if over is None else [over])]
        specs.append(replace(step.spec, after=tuple(dict.fromkeys(parents)), over=over))
    _refuse_cycles(workflow, specs)
    last = len(specs) - 1 if result is None else position(result)
    return replace(outline, steps=tuple(specs), result=last)


def _refuse_cycles(workflow: str, specs: list[StepSpec]) -> None:
    try:
        graphlib.TopologicalSorter(dict(enumerate(spec.after for spec in specs))).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(specs[position].name for position in error.args[1][:20])
        raise InvalidWorkflow(
            f"{workflow} has a cycle ({cycle}); to loop, return Continue from a step"
        ) from None
