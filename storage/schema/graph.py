"""A workflow's shape and policies: all that a run needs, apart from code."""

import hashlib

import msgspec
from msgspec import Struct


class RetryPolicy(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A `Retry`, as it is stored."""

    attempts: int
    delay: float
    factor: float
    max_delay: float
    jitter: float
    crashes: int
    blocks: bool = False  # when it is spent, the run waits for a person and does not fail


class StepSpec(Struct, frozen=True, array_like=True):
    """A step's name, its place in the graph, and its policies."""

    name: str
    after: tuple[int, ...]  # positions in `Graph.steps`
    retry: RetryPolicy
    timeout: float | None = None
    lease: float | None = None
    undoable: bool = False
    over: int | None = None  # for a map, the step whose result holds the items
    collect: bool = False  # whether a map's failed items leave their errors in its result


class Graph(Struct, frozen=True, array_like=True):
    """The steps of a workflow, and the options of its runs."""

    workflow: str
    steps: tuple[StepSpec, ...]
    result: int
    max_concurrent: int | None = None
    timeout: float | None = None
    fail_fast: bool = False
    on_finish: StepSpec | None = None


class PackedGraph(Struct, frozen=True, array_like=True):
    """A graph as it travels and is stored: encoded once, and known by its digest."""

    workflow: str
    digest: bytes
    encoded: bytes

    @classmethod
    def of(cls, graph: Graph) -> "PackedGraph":
        encoded = msgspec.msgpack.encode(graph)
        return cls(graph.workflow, hashlib.blake2b(encoded, digest_size=16).digest(), encoded)

    def unpack(self) -> Graph:
        return msgspec.msgpack.decode(self.encoded, type=Graph)
