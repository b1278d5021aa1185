"""The settings that an engine is opened with."""

from msgspec import Struct


class Options(Struct, frozen=True):
    """All but `passive` and `survivors` are the arguments of `ActorSystem` of the same names."""

    flush_threshold: int = 256
    flush_interval: float = 0.05
    retention: float | dict[str, float] | None = None  # for every outcome, or by outcome
    purge_timeout: float = 300.0
    passive: bool = False  # it answers calls, but runs no step and starts no scheduled run
    on_failure: str | None = None  # a workflow's name
    survivors: tuple[str, ...] = ()  # the replicas that have outlived the last owner
