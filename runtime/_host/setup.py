"""Turns a host's arguments into what its engine is opened with."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from perdure._base import checks as check
from perdure._client.registry import Registry
from perdure._define.functions import definition_of, workflow_of
from perdure._define.graph import Function
from perdure._define.purge_order import PurgeOrder
from perdure._define.workflow import Workflow
from perdure._step.purge_hooks import call_release, call_runner
from perdure._worker.shipping import Packer
from perdure._worker.sources import LOADED
from perdure.actors.protocol.code import HOOKS, RELEASE, RUNNER
from perdure.actors.protocol.commands import Register
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.storage.schema.graph import Graph, PackedGraph
from perdure.storage.schema.records import Hooks

F = TypeVar("F", bound=Callable[..., Any])

# The hooks have executors of their own, so that a purge never waits behind ordinary steps.
RUNNER_EXECUTOR, RELEASE_EXECUTOR = f"\0{RUNNER}", f"\0{RELEASE}"


def optional_hook(what: str, hook: F | None, *parameters: str) -> F | None:
    return None if hook is None else check.taking(what, hook, *parameters)


class Setup:
    """The code that a host brings at the start."""

    def __init__(
        self,
        packer: Packer,
        workflows: Iterable[object],
        purge_runner: Callable[[PurgeOrder], object] | None,
        gate_release: Callable[[str, int], object] | None,
        on_failure: object = None,
    ) -> None:
        if isinstance(workflows, Workflow) or definition_of(workflows):
            raise TypeError("workflows takes several; put the workflow in a list")
        self.on_failure = None if on_failure is None else _handler_name(on_failure)
        workflows = workflows if on_failure is None else [*workflows, on_failure]
        self.registry = Registry(packer)
        self.registrations: list[Register] = []
        by_name: dict[str, Workflow[Any, Any]] = {}
        needed = {
            id(each): each for wf in workflows for each in self.registry.with_what_it_uses(wf)
        }
        with LOADED.without_reloads():
            for workflow in needed.values():
                self.registrations.append(self.registry.prepare(workflow))
                if by_name.setdefault(workflow.name, workflow) is not workflow:
                    raise InvalidWorkflow(f"two workflows are named {workflow.name!r}; rename one")
                self.registry.note(workflow, self.registrations[-1])
        hooks = {}
        if runner := optional_hook(RUNNER, purge_runner, "order"):
            hooks[RUNNER] = Function(partial(call_runner, runner), RUNNER_EXECUTOR)
        if release := optional_hook(RELEASE, gate_release, "account", "job_id"):
            hooks[RELEASE] = Function(partial(call_release, release), RELEASE_EXECUTOR)
        self.hooks = Hooks(RUNNER in hooks, RELEASE in hooks)
        if hooks:
            code = packer.pack(HOOKS, hooks, wrap=False)
            self.registrations.append(Register(PackedGraph.of(Graph(HOOKS, (), 0)), code))


def _handler_name(on_failure: object) -> str:
    if (definition := definition_of(on_failure)) is not None:
        check.taking("on_failure", definition.fn, "info")
    return workflow_of("on_failure", on_failure).name
