"""Perdure on PostgreSQL, with its defaults. It is the owner unless another has the store open."""

from benchmarks import database, workflows
from benchmarks.engines.on_perdure import Perdure
from perdure import ActorSystem, PostgresStore


def store_for(directory: str) -> PostgresStore:
    return PostgresStore(database.url(), schema=database.schema_for(directory))


class PerdureOnPostgres(Perdure):
    def __init__(self, directory: str) -> None:
        self._schema = database.schema_for(directory)
        self.system = ActorSystem(store_for(directory), workflows.FIXED.values())

    def stored_bytes(self) -> int:
        return database.size_of(self._schema)
