"""Remembers which workflows a host has registered, so that `start` does it only when need be."""

from typing import TYPE_CHECKING, Any, NamedTuple

from perdure._base import checks as check
from perdure._base.ops import Op
from perdure._define.functions import Definition, workflow_of
from perdure._define.graph import StepNames
from perdure._define.reach import reachable
from perdure._define.workflow import Workflow
from perdure._worker.sources import LOADED, Sources
from perdure.actors.protocol import commands
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.storage.schema.graph import PackedGraph

if TYPE_CHECKING:
    from perdure._worker.shipping import Packer


class Registered(NamedTuple):
    """What a client knows of a workflow that it has registered."""

    graph: PackedGraph
    names: StepNames | None
    code: Code | None
    module: str | None  # of a decorated function


class Registry:
    """With no `packer`, only graphs are registered, and never code."""

    def __init__(self, packer: "Packer | None") -> None:
        self._packer = packer
        self._registered: dict[str, Registered] = {}
        self._sources: Sources = {}  # the versions that the registered code is held to

    def prepare(self, workflow: Workflow[Any, Any]) -> commands.Register:
        """The call that registers `workflow`. It counts as registered after `note`."""
        graph = check.typed("a workflow", workflow, Workflow)._graph()
        known, module = self._registered.get(workflow.name), _module_of(workflow)
        if known is not None and None not in (known.module, module) and known.module != module:
            raise InvalidWorkflow(
                f"the name {workflow.name!r} is taken by a function of module {known.module}; "
                f"give the one in {module} another with name=..."
            )
        if self._packer is None or not workflow._functions:
            return commands.Register(graph, None)
        return commands.Register(graph, self._packer.pack(workflow.name, workflow._functions))

    def note(self, workflow: Workflow[Any, Any], call: commands.Register) -> Registered:
        steps = [(name, step.call) for name, step in workflow._steps.items()]
        registered = Registered(
            call.graph, StepNames(steps) if steps else None, call.code, _module_of(workflow)
        )
        self._sources = LOADED.latest | self._sources
        self._registered[workflow.name] = registered
        return registered

    def code(self) -> dict[str, Code]:
        """All that has been registered with its code, by workflow."""
        return {name: known.code for name, known in self._registered.items() if known.code}

    def with_what_it_uses(self, wf: object) -> list[Workflow[Any, Any]]:
        """A workflow, and then its aliases and the functions that it runs as children."""
        first = workflow_of("a workflow", wf)
        if self._packer is None:
            return [first]
        found = {id(first): first}
        for workflow in (pending := [first]):
            calls = [function.call for function in workflow._functions.values()]
            own = [call for call in calls if isinstance(call, Definition)]
            for definition in own + reachable(calls).started:
                pending += [each for each in definition.workflows if id(each) not in found]
                found |= {id(each): each for each in definition.workflows}
        return list(found.values())

    def register(self, wf: object) -> Op[Registered]:
        """What it uses goes first, so that no run of it misses that."""
        workflows = self.with_what_it_uses(wf)[::-1]
        for workflow, call in [(workflow, self.prepare(workflow)) for workflow in workflows]:
            yield call
            registered = self.note(workflow, call)
        yield from self._follow_reloads(workflows[-1].name)
        return registered

    def ensure(self, workflow: Workflow[Any, Any] | str) -> Op[tuple[str, bytes | None]]:
        """The workflow's name and its graph's digest; for a bare name, no digest."""
        if isinstance(workflow, str):
            return check.name("the workflow's name", workflow), None
        known = self._registered.get(check.typed("the workflow", workflow, Workflow).name)
        if known is None or known.graph is not workflow._graph():
            known = yield from self.register(workflow)
        return workflow.name, known.graph.digest

    def names(self, workflow: str) -> StepNames | None:
        known = self._registered.get(workflow)
        return None if known is None else known.names

    def _follow_reloads(self, newest: str) -> Op[None]:
        """Workflows share modules, so when one has brought a new version, the others get it too."""
        sources = LOADED.latest
        is_same = all(sources.get(name, held) == held for name, held in self._sources.items())
        if self._packer is None or is_same:
            return
        for name, known in list(self._registered.items()):
            is_current = self._registered[name] is known  # another thread may have registered it
            if is_current and name != newest and known.code and known.code.shipment:
                yield commands.Register(known.graph, self._packer.with_sources(known.code, sources))
        self._sources |= sources


def _module_of(workflow: Workflow[Any, Any]) -> str | None:
    function = workflow._functions.get(workflow.name)
    return function.call.module if function and isinstance(function.call, Definition) else None
