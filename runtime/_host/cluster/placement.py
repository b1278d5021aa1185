"""Chooses a replica for each task. To the engine, all replicas together are one set of executors.

A task goes only to a replica that has its function and its executor, and among those to one with
the most of its recorded patches. The owner's own executors are asked first, since they are nearest.
"""

from collections.abc import Collection, Iterable
from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from perdure._executors.protocol import ExecutorHost
from perdure._host.cluster.local import LocalCode, LocalSteps, lacking, spec_for
from perdure._host.cluster.remote import RemoteReplica
from perdure._host.cluster.wire import Manifest, Offer
from perdure.actors.core import logs
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code, FunctionSpec
from perdure.actors.protocol.commands import Register
from perdure.actors.protocol.executor import Executor
from perdure.actors.protocol.journal_keys import PATCH, parts_of
from perdure.storage.schema.graph import PackedGraph

Replica: TypeAlias = LocalSteps | RemoteReplica
Node: TypeAlias = tuple[int, str, int | None]  # a run's number, a function and an item

MOST_GIVEN_BACK = 10_000  # nodes for which it is remembered which replicas could not run them


class Placement:
    """The `Executors` of an owner's dispatcher. Only reports come from other threads."""

    def __init__(self, name: str, code: LocalCode) -> None:
        self.local, self._code = LocalSteps(name, code), code
        self.remotes: dict[str, RemoteReplica] = {}
        self.by_name: dict[str, Executor] = {name: Lane(self, name) for name in code.executors}
        self.close = self.local.close
        self._own_offers: dict[str, Offer] = {}  # as of the last `merge` of each
        self._capable: dict[tuple[str, str, str], list[Replica]] = {}
        self._placed: dict[int, tuple[Replica, tasks.Task]] = {}  # by token
        self._parked: dict[int, Replica] = {}  # by the token of the task that left the function
        self._given_back: dict[Node, dict[Replica, tasks.Missing]] = {}
        self._warned_of: set[tuple[str, str]] = set()  # a replica and a workflow

    def open(self, host: ExecutorHost) -> None:
        self._host = host
        self.local.open(host, self.report)

    # As code and replicas come and go.

    def merge(self, workflow: str, graph: PackedGraph | None = None) -> Register:
        """What the engine must know of a workflow now. Where versions differ, the newest wins."""
        self._capable.clear()
        self._given_back.clear()
        self._warned_of.clear()
        if (own := self._code.manifest.offers.get(workflow)) is not None:
            self._own_offers[workflow] = own
        holders = [
            (manifest.offers[workflow], manifest.executors)
            for _, manifest in self._manifests()
            if workflow in manifest.offers
        ]
        holders.sort(key=lambda holder: holder[0].registered_at)
        # One whose executor is nowhere stays as it is, so that the engine names what is missing.
        functions = {key: spec for offer, _ in holders for key, spec in offer.functions.items()}
        for offer, executors in holders:
            for key, spec in offer.functions.items():
                if spec.executor in executors:
                    functions[key] = self._in_its_lane(workflow, key, spec)
        if holders and graph is None:
            graph = holders[-1][0].graph
        assert graph is not None, "a workflow that nobody has must come with its graph"
        return Register(graph, Code(workflow, functions, b"", live=self))

    def offered(self) -> dict[str, PackedGraph]:
        """A graph for each workflow that some replica has."""
        manifests = [self._code.manifest, *(each.manifest for each in self.remotes.values())]
        return {
            name: offer.graph for each in manifests for name, offer in list(each.offers.items())
        }

    def _manifests(self) -> list[tuple[Replica, Manifest]]:
        own = Manifest(self._code.manifest.executors, self._own_offers)
        return [(self.local, own), *((each, each.manifest) for each in self.remotes.values())]

    def _in_its_lane(self, workflow: str, key: str, spec: FunctionSpec) -> FunctionSpec:
        """Steps that only some replicas can run wait apart, or they would hold up the others."""
        name = spec.executor
        for _, manifest in self._manifests():
            offer = manifest.offers.get(workflow)
            if spec.executor in manifest.executors and not (offer and key in offer.functions):
                name = f"{spec.executor}\0{workflow}"
        for lane in {spec.executor, name} - self.by_name.keys():
            self.by_name[lane] = Lane(self, lane)
        return replace(spec, executor=name)

    # As the engine hands out tasks.

    def submit(self, task: tasks.Task) -> bool:
        replicas: Collection[Replica] = self._capable_of(task)
        if len(replicas) > 1:
            replicas = self._in_order(task, self._with_patches(task, replicas))
        given_back = self._given_back.get(_node_of(task), {}) if self._given_back else {}
        if given_back:
            replicas = [each for each in replicas if each not in given_back]
        if not replicas:
            self._given_back.pop(_node_of(task), None)  # after a `resume`, all get another try
            missing = next(reversed(given_back.values()), None) or lacking(task)
            self._host.report(tasks.Ended(task.token, missing))
            return True
        for replica in replicas:
            self._placed[task.token] = replica, task  # first, as it may report before it returns
            if replica.submit(task):
                return True
        del self._placed[task.token]
        return False

    def notify(self, notice: tasks.Notice) -> None:
        if (placed := self._placed.get(notice.token)) is not None:
            placed[0].notify(notice)
        elif type(notice) is tasks.Cancelled and notice.token in self._parked:
            self._parked.pop(notice.token).notify(notice)

    def kill(self, token: int) -> None:
        if (placed := self._placed.get(token)) is not None:
            placed[0].kill(token)

    def report(self, report: tasks.Report) -> None:
        if type(report) is tasks.Ended and (placed := self._placed.pop(report.token, None)):
            outcome = report.outcome
            if type(outcome) is tasks.Missing:
                self._host.post(partial(self._give_back, *placed, report.token, outcome))
                return
            if type(outcome) is tasks.Suspended and outcome.parked:
                self._parked[report.token] = placed[0]
        self._host.report(report)

    def _give_back(
        self, replica: Replica, task: tasks.Task, token: int, missing: tasks.Missing
    ) -> None:
        """One replica's code does not fit the run. That blocks it only if no other's may."""
        refused = self._given_back.pop(_node_of(task), {}) | {replica: missing}
        outcome: tasks.Outcome = missing
        if any(each not in refused for each in self._with_patches(task, self._capable_of(task))):
            if len(self._given_back) >= MOST_GIVEN_BACK:
                del self._given_back[next(iter(self._given_back))]
            self._given_back[_node_of(task)] = refused
            outcome = tasks.Lost(f"{replica.name} gave it back: {missing.reason}", counted=False)
            if (replica.name, task.workflow) not in self._warned_of:
                self._warned_of.add((replica.name, task.workflow))
                logs.warning(
                    "a step of %r goes to another replica: %s", task.workflow, outcome.reason
                )
        self._host.report(tasks.Ended(token, outcome))

    def _capable_of(self, task: tasks.Task) -> list[Replica]:
        if (found := self._capable.get(key := (task.workflow, task.function, task.step))) is None:
            found = self._capable[key] = [
                replica
                for replica, manifest in self._manifests()
                if (offer := manifest.offers.get(task.workflow))
                and (spec := spec_for(offer.functions, task))
                and spec.executor in manifest.executors
            ]
        return found

    def _with_patches(self, task: tasks.Task, replicas: Collection[Replica]) -> list[Replica]:
        """A recorded patch that none of them has was dropped from the code, and does not count."""
        patches = {
            replica: manifest.offers[task.workflow].patches
            for replica, manifest in self._manifests()
            if replica in replicas
        }
        if len(set(patches.values())) <= 1:
            return list(replicas)
        recorded = {name for kind, name in map(parts_of, task.journal or ()) if kind == PATCH}
        if task.resumes:  # it has only the end of its journal, so any patch may be recorded
            keeper = self._parked.get(task.resumes)
            recorded.update(*([patches[keeper]] if keeper in patches else patches.values()))
        most = max(len(recorded & each) for each in patches.values())
        return [replica for replica, each in patches.items() if len(recorded & each) == most]

    def _in_order(self, task: tasks.Task, replicas: Iterable[Replica]) -> list[Replica]:
        keeper = self._parked.get(task.resumes)
        return sorted(
            replicas, key=lambda r: (r is not keeper, r is not self.local, len(r.running))
        )


class Lane:
    """One of the engine's executors: all the replicas' executors of one name."""

    def __init__(self, placement: Placement, name: str) -> None:
        self._placement, self._remotes, self._name = placement, placement.remotes, name
        self._local = placement.local.executors.get(name)  # each is in just one lane
        self.submit, self.notify, self.kill = placement.submit, placement.notify, placement.kill

    @property
    def delay(self) -> str | None:
        if any(self._name in each.manifest.executors for each in self._remotes.values()):
            return None
        return getattr(self._local, "delay", None)

    def flush(self) -> None:
        if self._local is not None:
            self._local.flush()
        for remote in self._remotes.values():
            remote.flush()

    def recall(self) -> None:
        if self._local is not None:
            self._local.recall()
        for remote in self._remotes.values():
            remote.recall()

    def workers(self) -> dict[str, int]:
        own = {} if self._local is None else self._local.workers()
        by_replica = {self._placement.local.name: own}
        by_replica |= {r.name: r.workers.get(self._name, {}) for r in self._remotes.values()}
        return {
            f"{worker} on {replica}": held
            for replica, workers in by_replica.items()
            for worker, held in workers.items()
        }


def _node_of(task: tasks.Task) -> Node:
    return task.run_number, task.function, task.item
