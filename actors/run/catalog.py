"""Today's code and the stored graphs, by workflow."""

from perdure.actors.protocol.code import Code
from perdure.actors.protocol.errors import InvalidWorkflow
from perdure.actors.run.machine.plan import Plan
from perdure.storage.schema.graph import PackedGraph
from perdure.storage.store import Store

PLANS_KEPT = 64


class Catalog:
    """Code is kept only in memory, by workflow. Graphs are stored, by digest."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._plans: dict[bytes, Plan] = {}
        self.code: dict[str, Code] = {}

    def register(self, graph: PackedGraph, code: Code | None) -> None:
        """A name stands for the graph that last came with code, or else for the first."""
        name = graph.workflow.encode()
        self.resolve(graph)
        newest = self._store.workflows.get(name)
        if newest is None or (code is not None and newest != graph.digest):
            self._store.workflows.put(name, graph.digest)
        if code is not None:
            self.code[graph.workflow] = code

    def resolve(self, workflow: PackedGraph | str) -> bytes:
        """The digest of a graph, which is stored from now on, or of a name's newest graph."""
        if isinstance(workflow, PackedGraph):
            if self._store.graphs.get(workflow.digest) is None:
                self._store.graphs.put(workflow.digest, workflow)
            return workflow.digest
        digest = self._store.workflows.get(workflow.encode())
        if digest is None:
            raise InvalidWorkflow(
                f"no workflow named {workflow!r} was ever registered in this store; "
                "register it, or pass the Workflow itself"
            )
        return digest

    def plan(self, digest: bytes) -> Plan:
        plan = self._plans.get(digest)
        if plan is None:
            if len(self._plans) == PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[digest] = Plan(self._store.graphs.require(digest).unpack())
        return plan
